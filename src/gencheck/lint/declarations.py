"""Traps in what a model declares about its prompts, its sampling and its positions."""

from collections.abc import Iterator

from gencheck.model.card import ModelCard
from gencheck.records.errors import first_line
from gencheck.records.finding import Evidence, Finding, PromptDifference
from gencheck.records.message import Message
from gencheck.records.skips import Skip

SAMPLE_CHAT = [Message(role="user", content="Hello")]

_AWKWARD_TEXTS = (
    "Steps:\n\n1. Mix 250 g",
    "x  = 12345",
    " leading space",
    "It's\ttabbed\n",
    "Привет, 世界 🙂",
    "a  b   c",
)
_USUAL_BASE = 1e4
_SKIP_SCALING = {
    "longrope": "DeepSpeed-MII",
    "yarn": "DeepSpeed-MII",
    "llama3": "DeepSpeed-MII",
    "linear": "DeepSpeed-MII",
}


def doubled_bos(card: ModelCard) -> Iterator[Finding]:
    bos = card.token_named("bos_token")
    if card.template and card.adds_bos and bos and card.render(SAMPLE_CHAT).startswith(bos):
        yield Finding(
            id="bos",
            severity="warning",
            blame="model",
            summary=f"Both the chat template and the tokenizer add {bos}, so a templated prompt sent as text gets two.",
            params={"value": card.bos_id, "token": bos},
            fix=f"Tokenise templated text with add_special_tokens=False, or cut {bos} off its start. "
            "DeepSpeed-MII's chat route and most /v1/completions routes add it again.",
        )


def auto_tokenizer(card: ModelCard) -> Iterator[Finding]:
    if card.gguf or not (card.folder / "tokenizer.json").is_file():
        return
    try:
        automatic = card.auto_tokenizer()
    except Exception as error:  # It needs remote code or another package.
        raise Skip(f"transformers cannot load the tokenizer ({first_line(error, 100)})") from None
    for text in _AWKWARD_TEXTS:
        ours, theirs = card.vocabulary.encode(text), automatic(text, add_special_tokens=False)["input_ids"]
        if ours != theirs:
            expected, seen = ("¦".join(card.vocabulary.decode([token]) for token in ids) for ids in (ours, theirs))
            yield Finding(
                id="tokenizer",
                severity="warning",
                blame="model",
                summary="This transformers' AutoTokenizer splits some text otherwise than the model's tokenizer.json.",
                params={"text": text},
                evidence=Evidence(prompts=PromptDifference(expected=expected, seen=seen)),
                fix='Set "tokenizer_class" to "PreTrainedTokenizerFast" in tokenizer_config.json, or send token ids.',
            )
            return


def sampling_defaults(card: ModelCard) -> Iterator[Finding]:
    defaults, who = card.sampling_defaults, "vLLM, SGLang's chat route and transformers apply these"
    if card.gguf:
        prefix, who = "general.sampling.", "llama-server applies these"
        defaults = {
            key.removeprefix(prefix): value for key, value in card.gguf.metadata.items() if key.startswith(prefix)
        }
    if defaults:
        listed = ", ".join(f"{name} {value}" for name, value in defaults.items())
        alters_greedy = any("penalty" in name for name in defaults)
        yield Finding(
            id="sampling-defaults",
            severity="warning" if alters_greedy else "info",
            blame="model",
            summary=f"The model declares {listed}. {who} to requests that leave them out; other engines do not."
            + " The penalty changes greedy output too." * alters_greedy,
            params=defaults,
            fix="Send every sampling setting with every request, or start vLLM with --generation-config vllm.",
        )


def rope_scaling(card: ModelCard) -> Iterator[Finding]:
    rope = card.rope
    if rope and not card.gguf and (engines := _SKIP_SCALING.get(rope.scaling or "")):
        yield Finding(
            id="rope-scale",
            severity="warning" if rope.scaling == "longrope" else "info",
            blame="model",
            summary=f"The model declares {rope.scaling} RoPE scaling, which {engines} does not apply.",
            params={"value": rope.factor, "scaling": rope.scaling},
            fix="Use another engine for this model; gencheck run shows whether one applies the scaling.",
        )


def rope_base_in_the_newer_field(card: ModelCard) -> Iterator[Finding]:
    rope = card.rope
    if (
        rope
        and not card.gguf
        and card.declared("rope_parameters")
        and not card.declared("rope_theta")
        and rope.base != _USUAL_BASE
    ):
        yield Finding(
            id="rope-base",
            severity="warning",
            blame="model",
            summary=f"The RoPE base {rope.base:,.0f} stands only in rope_parameters, where transformers 5 saves it. "
            f"An engine that reads only rope_theta takes {_USUAL_BASE:,.0f}, as Ollama 0.24.0 does on import.",
            params={"value": _USUAL_BASE, "declared": rope.base},
            fix=f'Add "rope_theta": {rope.base} beside rope_parameters in config.json.',
        )
