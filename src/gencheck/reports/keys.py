"""A run without API keys, wherever in it they came to stand."""

from gencheck.records.exchange import Exchange
from gencheck.records.run import Run
from gencheck.records.secrets import learn_keys, without_keys_within


def without_api_keys(run: Run) -> Run:
    learn_keys(run.launch, run.engine.target)
    fields = run.model_dump()
    if (hidden := without_keys_within(fields)) == fields:
        return run
    safe = Run.model_validate(hidden)
    for before, after in ((run, safe), (run.against, safe.against)):
        if before and after:
            _drop_pieces(before, after)
    return safe


def _texts(exchange: Exchange) -> tuple[object, ...]:
    request = exchange.request
    return request.prompt, request.messages, request.template_arguments, exchange.reply.message


def _drop_pieces(before: Run, after: Run) -> None:
    """Token ids, single tokens and excerpts would still spell a key that stood in a prompt or a reply."""
    held = set()
    for old, new in zip(before.exchanges, after.exchanges, strict=True):
        if _texts(old) != _texts(new):
            new.tokens = new.request.prompt_ids = new.reply.prompt_ids = new.reply.token_ids = None
            new.reply.logprobs = new.reply.call = None
            new.notes["held_key"] = True
            held.add(new.id)
    for finding in after.findings:
        if finding.example in held:
            finding.evidence.spot = finding.evidence.parsing = finding.reproduction = None
        if held:
            finding.evidence.prompts = None
