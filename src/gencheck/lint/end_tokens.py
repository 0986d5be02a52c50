"""End tokens on which a model's files disagree, and which engines will therefore not stop."""

import json
from collections.abc import Iterator

from gencheck.model.calls import ARGUMENT, TOOL
from gencheck.model.card import TEMPLATE_SOURCE, ModelCard
from gencheck.model.template import TemplateRefuses
from gencheck.model.turns import ANSWER, QUESTION, call_id, reply
from gencheck.records.finding import Evidence, Finding
from gencheck.records.message import Message, ToolCall

_TOKENIZER, _CONFIG, _GENERATION, _GGUF = "the tokenizer", "config.json", "generation_config.json", "the GGUF file"
_RESULT = "Savanna"
# llama.cpp stops on a token with one of these names, whatever the header says.
KNOWN_TO_LLAMA_CPP = frozenset(
    "<|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|ifm|im_end|> <|end|> <|return|> <|call|> <|calls|> <|flush|> "  # noqa: SIM905
    "<|endoftext|> <|end_of_text|> <end_of_turn> <end_of_utterance> <turn|> <|tool_response> <eos> </s> <EOT> _<EOT> "
    "[EOT] [EOS] <｜end▁of▁sentence｜> [e~[".split()
)

# For each engine: the files whose end ids it reads, and the setting that adds one.
_ENGINES: dict[str, tuple[tuple[str, ...], str]] = {
    "DeepSpeed-MII": ((_TOKENIZER,), 'stop={names} (through its client or gateway, stop="{token}")'),
    "Triton with TensorRT-LLM": ((_TOKENIZER,), '"end_id": {id}'),
    "TensorRT-LLM": ((_TOKENIZER,), "stop_token_ids={ids}, or --end_id {id} for run.py"),
    "vLLM": ((_TOKENIZER, _GENERATION), '"stop_token_ids": {ids}'),
    "SGLang": ((_TOKENIZER, _CONFIG, _GENERATION), '"stop_token_ids": {ids}'),
    "transformers": ((_GENERATION,), "eos_token_id={ids}"),
    "TGI": ((_TOKENIZER, _GENERATION), '"eos_token_id": {ids} in generation_config.json'),
}
_GGUF_ENGINES: dict[str, tuple[tuple[str, ...], str]] = {
    "llama.cpp": ((_GGUF, "its name"), "--override-kv tokenizer.ggml.eot_token_id=int:{id}"),
    "Ollama": ((_GGUF, "its name"), "PARAMETER stop {token} in the Modelfile"),
}


def _end_of_a_call(card: ModelCard) -> list[int]:
    """The special token that ends a turn with a tool call, if that is not the one that ends other turns."""
    call = reply("", ToolCall.of(TOOL, {ARGUMENT: ANSWER}))
    result = Message(role="tool", content=_RESULT, tool_call_id=call_id(0), name=TOOL)
    closings = []
    for chat in ([QUESTION, call], [QUESTION, call, result]):
        try:
            text = card.template.render(chat, generation_prompt=False) if card.template else ""
        except TemplateRefuses:
            return []
        closing = text.partition(TOOL)[2].partition(_RESULT)[0]
        closings.append([t for t in card.vocabulary.encode_continuation(closing) if t in card.vocabulary.special])
    last, earlier = closings
    if {*last, *earlier[: len(last) + 1]} & {*card.end_ids_by_source.get(TEMPLATE_SOURCE, ())}:
        return []
    return [token for token in last if token in card.end_tokens][:1] or [t for t in last if t in earlier][-1:]


def disagreements(card: ModelCard) -> Iterator[Finding]:
    sources, call_end = dict(card.end_ids_by_source), _end_of_a_call(card)
    names = {token: card.vocabulary.decode([token]) or f"token {token}" for token in (*card.end_tokens, *call_end)}
    declared = [f"{source}: {', '.join(f'{names[i]} ({i})' for i in ids)}" for source, ids in sources.items()]
    if not sources:
        yield Finding(
            id="end-tokens", blame="model", summary="The model declares no end token, so no engine will stop."
        )
        return
    turn_end = sources.get(TEMPLATE_SOURCE, [])
    sources.setdefault(_GENERATION, sources.get(_CONFIG, []))  # Engines fall back on config.json.
    sources["its name"] = [token for token, name in names.items() if name in KNOWN_TO_LLAMA_CPP]
    for token, name in sorted(names.items(), key=lambda pair: pair[0] not in turn_end):
        ids = [token, *(other for other in names if other != token)]
        values = {"id": token, "token": name, "ids": ids, "names": json.dumps([names[i] for i in ids])}
        settings = {
            engine: setting.format(**values)
            for engine, (read, setting) in (_GGUF_ENGINES if card.gguf else _ENGINES).items()
            if not any(token in sources.get(source, []) for source in read)
        }
        if not settings:
            continue
        # A chat model seldom writes an end token other than its turn's.
        is_rare = bool(turn_end) and token not in turn_end + call_end
        role = "ends a tool call" if token in call_end else "is an end token"
        role = "ends the model's turn" if token in turn_end else role
        yield Finding(
            id="end-tokens",
            severity="info" if is_rare else "error" if card.gguf or "vLLM" in settings else "warning",
            blame="model",
            summary=f"{name} (id {token}) {role}, but {', '.join(settings)} will not stop on it.",
            params={"value": token, "token": name, "engines": settings},
            evidence=Evidence(
                notes=[] if is_rare else ["; ".join(declared), *(f"{e}: {s}" for e, s in settings.items())]
            ),
        )
