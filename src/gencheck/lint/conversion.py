"""A GGUF file's header against the model that it was made from."""

from collections.abc import Iterator

from gencheck.lint.declarations import SAMPLE_CHAT
from gencheck.model.card import ModelCard
from gencheck.records.finding import Evidence, Finding, PromptDifference


def differences(file: ModelCard, source: ModelCard) -> Iterator[Finding]:
    assert file.gguf

    def differs(finding_id: str, what: str, seen: object, declared: object, key: str, **more: object) -> Finding:
        return Finding.model_validate(
            {
                "id": finding_id,
                "blame": "model",
                "summary": f"The GGUF file has {what} {seen}; its source has {declared}.",
                "params": {"value": seen, "declared": declared},
                "fix": f"Convert the model again, or correct {key} in the file.",
                **more,
            }
        )

    tokens = file.gguf.metadata.get("tokenizer.ggml.tokens", [])
    names = {
        token: source.vocabulary.tokenizer.id_to_token(token)
        for token in range(min(len(tokens), source.vocabulary.size))
    }
    # Converters respell the spaces in added tokens.
    renamed = [
        token for token, name in names.items() if name and name.replace("▁", " ") != tokens[token].replace("▁", " ")
    ]
    if renamed:
        yield differs(
            "tokenizer", f"as token {renamed[0]}", tokens[renamed[0]], names[renamed[0]], "tokenizer.ggml.tokens"
        )
    if not set(file.end_ids_by_source.get("the GGUF file", [])) & set(source.end_tokens):
        ends = file.end_ids_by_source.get("the GGUF file")
        yield differs("end-tokens", "the end ids", ends, list(source.end_tokens), "tokenizer.ggml.eos_token_id")
    if file.adds_bos != source.adds_bos:
        yield differs("bos", "add_bos_token", file.adds_bos, source.adds_bos, "tokenizer.ggml.add_bos_token")
    ours, theirs = (card.render(SAMPLE_CHAT) if card.template else "" for card in (source, file))
    if ours != theirs:
        evidence = Evidence(prompts=PromptDifference(expected=ours, seen=theirs))
        yield differs("chat-template", "one", "chat template", "another", "tokenizer.chat_template", evidence=evidence)
    if file.rope and source.rope:
        if abs(file.rope.base / source.rope.base - 1) > 1e-4:
            yield differs("rope-base", "the RoPE base", file.rope.base, source.rope.base, "rope.freq_base")
        has_factors = "rope_factors_long.weight" in file.gguf.tensors
        if (
            "longrope" if has_factors else file.rope.scaling
        ) != source.rope.scaling and source.rope.scaling != "dynamic":
            yield differs(
                "rope-scale", "the RoPE scaling", file.rope.scaling, source.rope.scaling, "the rope.scaling keys"
            )
    if layers := source.declared("num_hidden_layers", "n_layer"):
        blocks = file.gguf.setting("block_count", 0) - file.gguf.setting("nextn_predict_layers", 0)  # For drafting.
        if blocks != layers:
            yield differs("weights", "a layer count of", blocks, layers, "block_count")
