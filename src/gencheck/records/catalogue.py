"""What each finding means. `gencheck explain`, the default fixes and docs/findings.md all come from here."""

from typing import NamedTuple


class Entry(NamedTuple):
    topic: str
    meaning: str
    usual_causes: str
    fix: str
    """For an engine that has no remedy of its own. `{name}` stands for one of the finding's params."""

    @property
    def general_fix(self) -> str:
        return self.fix.replace(" (id {token_id})", "").replace("{declared:.0f}", "{declared}").format_map(_IN_GENERAL)


_IN_GENERAL = {"token": "the end token", "declared": "the declared value", "parameter": "the parameter"}
_IN_GENERAL |= {"field": "value for the field", "as_json": "the declared one"}

_REPORT = "Report it to the engine's maintainers; --markdown writes the report."
_NARROW = "Try the engine on a CPU, at full precision and on another version; gencheck matrix and bisect do the trying."

CATALOGUE: dict[str, Entry] = {
    "eos-ignored": Entry(
        "Stopping",
        "The model wrote an end token, and the engine went on generating.",
        "The engine stops on one end id and the model has several; no end id was set; ignore_eos is on; "
        "speculative decoding accepted tokens past the end.",
        "Make the engine stop on {token} (id {token_id}): add it to its end ids, or send it in stop_token_ids.",
    ),
    "eos-suppressed": Entry(
        "Stopping",
        "The engine does not choose the end token where the model clearly wants it.",
        "An ignore-EOS flag, a minimum length or a logit bias that masks the token.",
        "Turn off whatever masks {token}: an ignore-EOS flag, a minimum length or a logit bias.",
    ),
    "eos-padding": Entry(
        "Stopping",
        "The reply ends rightly, and is then filled up to the limit with end or padding tokens.",
        "A pre-filled output buffer is decoded whole, without regard to the sequence length.",
        "Cut the output at the sequence length that the engine returns, or at the first {token}, before decoding.",
    ),
    "early-stop": Entry(
        "Stopping",
        "The reply ends where the model would clearly go on.",
        "An ordinary token is set as an end token; a default stop string; a repetition guard; a server-side cap.",
        "Look for end ids, stop strings or a token limit in the engine's own configuration.",
    ),
    "stop-string": Entry(
        "Stopping",
        "A stop string was passed over, or text was lost while one was being matched.",
        "Matching by token and not by text; held-back text that is never flushed.",
        "Cut replies at the stop string in the client for now. " + _REPORT,
    ),
    "finish-reason": Entry(
        "Stopping",
        "The finish reason does not say why the reply ended.",
        "A constant reason, or a wrapper that drops the engine's own.",
        "Compare the token count with max_tokens in the client for now. " + _REPORT,
    ),
    "usage": Entry(
        "Stopping",
        "The count of completion tokens is far from the reply's length.",
        "Counting stream chunks, or the prompt too.",
        "Do not bill or limit by the engine's counts. " + _REPORT,
    ),
    "bos": Entry(
        "Prompt",
        "The prompt's first token is missing, doubled or another one.",
        "Templated text is tokenised with special tokens added; wrong BOS metadata in a converted file.",
        "Let either the template or the tokenizer add the BOS token, as the model's files say, and not both.",
    ),
    "chat-template": Entry(
        "Prompt",
        "The engine turns a chat into another prompt than the model's own template gives.",
        "A built-in or generic template; a lost or added system prompt; no generation prompt; tools, results or "
        "reasoning left out of the history.",
        "Give the engine the model's own chat template, or render chats in the client and send raw prompts.",
    ),
    "tokenizer": Entry(
        "Prompt",
        "The engine splits the prompt into other tokens than the model's tokenizer.",
        "Another pre-tokenizer in a converted file; special tokens read as plain text; an added space.",
        "Give the engine the model's own tokenizer.json, or send token ids.",
    ),
    "prompt-truncated": Entry(
        "Prompt",
        "Part of a long prompt is dropped without an error.",
        "A small default context, with truncation on.",
        "Raise the engine's context length, and turn truncation off so that a long prompt is refused.",
    ),
    "rope-base": Entry(
        "Forward pass",
        "The rotary position embedding uses another base frequency than the model declares.",
        "rope_theta is not read, so 10,000 applies; an overriding flag; a bad conversion.",
        "Set the engine's RoPE base (rope_theta) to {declared:.0f}.",
    ),
    "rope-scale": Entry(
        "Forward pass",
        "Positions are scaled otherwise than the model declares, or its declared scaling is not applied.",
        "A flag for longer contexts; an engine that lacks this kind of scaling.",
        "Remove any RoPE scaling override, and check that this engine version supports the scaling in config.json.",
    ),
    "attention-window": Entry(
        "Forward pass",
        "Attention reaches further or less far back than the model declares.",
        "A sliding window that is imposed, or not implemented; a cache that is too short.",
        "Set the engine's attention window to what config.json declares.",
    ),
    "context-shift": Entry(
        "Forward pass",
        "At its context limit the engine drops part of the context and goes on.",
        "Context shifting is on, with a context that is too small.",
        "Raise the engine's context length, and turn context shifting off.",
    ),
    "wrong-position": Entry(
        "Forward pass",
        "The next token is picked from the logits of a padding slot or a neighbouring position.",
        "Logits are read from the last slot of a padded input; right padding in a batch.",
        "Turn off options that trim logits or pad to fixed shapes; gencheck matrix finds which. " + _REPORT,
    ),
    "layer": Entry(
        "Forward pass",
        "A block or a router is missing, scaled or given the wrong RoPE, or two layers are swapped.",
        "A tensor that a converter or a loader lost, scaled or misnamed; a kernel or device that only some layers use.",
        "Pass the engine's weight file as --weights. If its tensors are sound, report it to the engine's maintainers.",
    ),
    "rope-pairing": Entry(
        "Forward pass",
        "In every layer, RoPE pairs other dimensions of Q and K than the model does.",
        "A converter that did not permute Q and K, or did so twice; the wrong RoPE type (NeoX or normal).",
        "Convert the model again with a current converter. If that does not help, the engine has the wrong RoPE type "
        "for this architecture. " + _REPORT,
    ),
    "config-field": Entry(
        "Forward pass",
        "The engine takes another value for a field of the model's config.",
        "A port that does not read the field, so that a default applies; an overriding flag; a bad conversion.",
        "Set the engine's {field} to {as_json}. If it has that value already, it does not read the field. " + _REPORT,
    ),
    "kv-cache": Entry(
        "Forward pass",
        "The KV cache is quantised, which adds noise. The limit allows for it, so a small fault may go unseen.",
        "A flag that saves memory.",
        "If the quality matters more than the memory, keep the KV cache in 16 bits.",
    ),
    "weights": Entry(
        "Forward pass",
        "Tensors in the engine's weight file differ from the source model's by more than quantisation.",
        "A bad conversion, a damaged download, or a file made from another model.",
        "Convert the model again with a current converter, or download the file again.",
    ),
    "intermittent": Entry(
        "Forward pass",
        "Some replies disagree with the model, and others do not.",
        "One replica, GPU or worker of several has other settings or weights; a race; a state that outlives a request.",
        "Run gencheck on each replica alone, and compare their flags, versions and weight files.",
    ),
    "unexplained": Entry(
        "Forward pass",
        "The engine's tokens differ from the model's by more than its precision explains, and no known cause fits.",
        "Damaged weights; a wrong kernel; a coarser precision than was assumed; another model than --model.",
        "Check that --model is what the engine serves, and pass its weight file as --weights to look for damaged "
        "tensors. If it is quantised further than was assumed, give --precision. " + _NARROW,
    ),
    "drift": Entry(
        "Forward pass",
        "The engine's logprobs differ from those that it gave when a baseline was recorded, or from another set-up's.",
        "Another version, flag, GPU or weight file. Other kernels alone give a warning.",
        "If the change was meant, record the baseline again. --model tells which side is right, and names the cause.",
    ),
    "logprobs": Entry(
        "Forward pass",
        "The logprobs that the engine reports are not the model's.",
        "Logits reported as logprobs; values from a neighbouring position.",
        "Do not rely on this engine's logprobs. " + _REPORT,
    ),
    "temperature": Entry(
        "Sampler",
        "The engine samples at another temperature than was asked for.",
        "A proxy or a model default overrides the request; it is applied twice, or not at all.",
        "Look for a temperature in the engine's or a proxy's configuration that overrides the request's.",
    ),
    "top-k": Entry(
        "Sampler",
        "Only the k likeliest tokens are drawn, with another k than was asked for.",
        "A default of the engine or the model.",
        "Send top_k with every request (0 or -1 turns it off).",
    ),
    "top-p": Entry(
        "Sampler",
        "The nucleus is another size than was asked for.",
        "A default of the engine or the model.",
        "Send top_p with every request (1.0 turns it off).",
    ),
    "min-p": Entry(
        "Sampler",
        "Tokens far below the likeliest are cut otherwise than was asked for.",
        "A default of the engine or the model.",
        "Send min_p with every request (0 turns it off).",
    ),
    "repetition-penalty": Entry(
        "Sampler",
        "Tokens that have occurred are penalised although the request did not ask for it, even at temperature 0.",
        "A default of the engine or the model.",
        "Send {parameter} at its neutral value with every request, or change the engine's default.",
    ),
    "parameter-ignored": Entry(
        "Sampler",
        "The engine accepts a parameter, and it has no effect.",
        "It is parsed and never passed on, or this backend lacks it.",
        "Do not rely on {parameter} with this version. " + _REPORT,
    ),
    "cache": Entry(
        "Serving",
        "A request is right on its own, and wrong when it shares a prefix with an earlier one.",
        "Stale or wrongly shifted entries in the prefix cache.",
        "Turn prefix caching off. " + _REPORT,
    ),
    "batching": Entry(
        "Serving",
        "A request is right on its own, and wrong or cut off when others are in flight.",
        "Padding or masks in a batch; slots that mix; a server that interrupts a running request.",
        "Send one request at a time. " + _REPORT,
    ),
    "prefill-decode": Entry(
        "Serving",
        "On the same tokens, the engine's prefill and its decoding differ. With a reference, it says which is wrong.",
        "The two have separate kernels. Only decoding reads the KV cache back, and runs in a captured graph.",
        "Try another attention back end, no graphs, and an unquantised KV cache. " + _REPORT,
    ),
    "stream-mismatch": Entry(
        "Serving",
        "The same request gives another text when it is streamed or asks for logprobs.",
        "Tokens are decoded one at a time, which loses characters that span tokens, and spaces.",
        "Turn streaming off where the text matters. " + _REPORT,
    ),
    "engine-error": Entry(
        "Serving",
        "The engine answers sound requests with an error of its own.",
        "A crash in the backend; too little memory; output that its own parser rejects.",
        "See the engine's log for the error.",
    ),
    "refused": Entry(
        "Serving",
        "The engine refuses ordinary requests, so they could not be judged.",
        "A chat template that does not render; a context that is too short; a quota; a content filter.",
        "See the engine's log for why it refuses them.",
    ),
    "wrong-reply": Entry(
        "Serving",
        "A request gets the reply that belongs to another request.",
        "A response cache with a wrong key; a proxy or a scheduler that mixes requests up.",
        "Turn off response caching, and send the requests to the engine directly, without a proxy. " + _REPORT,
    ),
    "tool-call": Entry(
        "Tools and reasoning",
        "The engine's parser loses, leaks or changes a tool call that the model wrote.",
        "No tool parser is on, or another model's; markup inside a value; a separate code path for streams.",
        "Start the engine with this model's tool parser. If it has that already, report the fault to its maintainers; "
        "--markdown writes the report.",
    ),
    "reasoning": Entry(
        "Tools and reasoning",
        "The engine's parser loses reasoning, leaves it in the content, or takes the answer for it.",
        "No reasoning parser is on, or another model's; a block that the prompt opened or closed.",
        "Start the engine with this model's reasoning parser. If it has that already, report the fault to its "
        "maintainers; --markdown writes the report.",
    ),
    "image-ignored": Entry(
        "Images",
        "The model gets no image, or an earlier one, in place of the one that was sent.",
        "A gateway or a chat template that keeps only the text; a cache whose key leaves the image out.",
        "Send the request straight to the engine, with prefix and multimodal caching off. If the image counts then, "
        "the fault is in what you left out.",
    ),
    "image-preprocessing": Entry(
        "Images",
        "The engine prepares an image otherwise than the model's processor: its tiling, size, normalisation, "
        "channel order, alpha or orientation, or the order of several.",
        "Preprocessing that was rewritten by hand; wrong values in a converted projector; a gateway that re-encodes "
        "images.",
        "Compare the engine's image settings with the model's preprocessor_config.json, and send the request past any "
        "gateway. If neither is the cause, report it to the engine's maintainers; --markdown writes the report.",
    ),
    "constant-token": Entry(
        "Text",
        "One token or character is repeated without end.",
        "NaN or overflow in the logits; a build for another GPU; logits from a padding slot.",
        _NARROW,
    ),
    "loop": Entry(
        "Text",
        "A phrase is repeated without end.",
        "Small and base models do it under greedy decoding. Otherwise: a lost context, or wrong positions.",
        _NARROW,
    ),
    "salad": Entry(
        "Text",
        "The reply turns into unrelated words, scripts and scraps of code.",
        "Unlikely tokens drawn at a high temperature; a strong penalty; damaged weights or cache.",
        _NARROW,
    ),
    "leaked-token": Entry(
        "Text",
        "A special or byte token shows in the text.",
        "Special tokens are not skipped when decoding; a wrong template; a missing reasoning parser.",
        "Decode with special tokens skipped, and check the chat template.",
    ),
    "run-on": Entry(
        "Text",
        "The reply goes on after its answer, into invented turns or unrelated text.",
        "An end token that is ignored and stripped; a base model, which simply goes on.",
        "Make the engine stop on the token that ends the model's turn; gencheck lint names it.",
    ),
    "broken-text": Entry(
        "Text",
        "Characters or spaces were damaged when tokens were turned into text.",
        "Tokens decoded one at a time; a wrong character encoding; cumulative chunks joined.",
        "Decode the whole sequence of tokens at once, as UTF-8.",
    ),
    "empty": Entry(
        "Text",
        "The reply has no text.",
        "Only special tokens were generated; a prompt with no generation prompt; NaN in the logits.",
        "Check the chat template, and look at the token ids. " + _NARROW,
    ),
    "end-tokens": Entry(
        "Model files",
        "The model's files disagree on which tokens end a reply, so some engines will not stop.",
        "A chat model whose turn ends with another token than its tokenizer's EOS.",
        "List every end token in generation_config.json, and make the turn's end token the tokenizer's EOS.",
    ),
    "sampling-defaults": Entry(
        "Model files",
        "The model declares sampling settings that some engines apply silently and others ignore.",
        "Values in generation_config.json or in the GGUF metadata.",
        "Send every sampling setting with every request.",
    ),
}
