"""A run without API keys, wherever in it they came to stand."""

from collections.abc import Iterator

from gencheck.records.exchange import Exchange
from gencheck.records.run import Run
from gencheck.records.secrets import also_hiding, keys_in_fields, learn_keys, without_keys_within


def without_api_keys(run: Run) -> Run:
    learn_keys(run.launch, run.engine.target)
    fields = run.model_dump()
    with also_hiding(key for exchange in run.exchanges for key in _keys_in_its_body(exchange)):
        if (hidden := without_keys_within(fields)) == fields:
            return run
    safe = Run.model_validate(hidden)
    for before, after in ((run, safe), (run.against, safe.against)):
        if before and after:
            _drop_excerpts(before, after)
    return safe


def exchange_without_keys(exchange: Exchange) -> Exchange:
    fields = exchange.model_dump()
    if (hidden := without_keys_within(fields)) == fields:
        return exchange
    _drop_pieces(exchange, safe := Exchange.model_validate(hidden))
    return safe


def _keys_in_its_body(exchange: Exchange) -> Iterator[str]:
    original = exchange.request.original
    return keys_in_fields((exchange.request.extra | (original.body if original else {})).items())


def _texts(exchange: Exchange) -> tuple[object, ...]:
    request = exchange.request
    return request.prompt, request.messages, request.template_arguments, exchange.reply.message


def _drop_pieces(old: Exchange, new: Exchange) -> bool:
    """Token ids and single tokens would still spell a key that stood in a prompt or a reply. True if one did."""
    if held_a_key := _texts(old) != _texts(new):
        new.tokens = new.request.prompt_ids = new.reply.prompt_ids = new.reply.token_ids = None
        new.reply.logprobs = new.reply.call = None
        new.notes["held_key"] = True
    return held_a_key


def _drop_excerpts(before: Run, after: Run) -> None:
    held = {new.id for old, new in zip(before.exchanges, after.exchanges, strict=True) if _drop_pieces(old, new)}
    for finding in after.findings:
        if finding.example in held:
            finding.evidence.spot = finding.evidence.parsing = finding.reproduction = None
        if held:
            finding.evidence.prompts = None
