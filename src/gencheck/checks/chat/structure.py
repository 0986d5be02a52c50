"""What any reply with tools must keep to, whatever the model: the rules of the API, and the request's tool_choice."""

from collections.abc import Iterator

from gencheck.checks.chat.findings import about_parsing
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding
from gencheck.scorers.observations import Observations


def was_cut(exchange: Exchange) -> bool:
    reply = exchange.reply
    return reply.finish_reason == "length" or (reply.completion_tokens or 0) >= (exchange.token_limit or 10**9)


def broken_rules(inputs: Observations, exchange: Exchange) -> Iterator[Finding]:
    reply, calls = exchange.reply, exchange.reply.calls or []
    if not all(call.name.strip() for call in calls) and not was_cut(exchange):
        yield about_parsing(inputs, exchange, "tool-call", "The engine sends a call with no name.", "no name")
    if exchange.is_own and any(not call.arguments for call in calls) and not was_cut(exchange):
        summary = "The engine sends an empty string as the arguments of a call, which a client cannot parse as JSON."
        yield about_parsing(inputs, exchange, "tool-call", summary, "no arguments")
    if not exchange.check:  # A log need not keep to the API.
        return
    for error in reply.api_errors or ():
        yield about_parsing(inputs, exchange, "tool-call", f"The engine sends {error}.", error)
    # OpenAI itself says `stop` after a call that the request forced.
    if calls and reply.finish_reason == "stop" and not exchange.request.settings.constrained:
        summary = "The engine reports the finish reason stop for a reply with tool calls, so a client may not run them."
        yield about_parsing(inputs, exchange, "finish-reason", summary, "stop")
    elif reply.finish_reason == "tool_calls" and not calls:
        summary = "The engine reports the finish reason tool_calls, but sends no call."
        yield about_parsing(inputs, exchange, "tool-call", summary, "lost")


def cut_reported_as_complete(inputs: Observations, exchange: Exchange) -> Iterator[Finding]:
    """For a reply whose limit lay in the middle of a call."""
    if exchange.reply.finish_reason in ("stop", "tool_calls") and was_cut(exchange):
        summary = (
            f"The engine reports the finish reason {exchange.reply.finish_reason} for a call that max_tokens cut off."
        )
        yield about_parsing(inputs, exchange, "finish-reason", summary, "cut")


def ignored_choice(inputs: Observations, exchange: Exchange) -> Iterator[Finding]:
    """A call that stayed in the content still counts as made: that is the parser's fault, and found apart."""
    request, reply = exchange.request, exchange.reply
    settings, names = request.settings, [call.name for call in reply.calls or ()]
    made = names or [name for name in request.functions if name in reply.text]
    has_ended = not was_cut(exchange)
    if settings.named_tool and (set(names) - {settings.named_tool} or (has_ended and settings.named_tool not in made)):
        yield _ignored(inputs, exchange, "tool_choice", "a tool_choice that names a function", "named")
    elif settings.tool_choice == "required" and has_ended and not made:
        yield _ignored(inputs, exchange, "tool_choice", 'tool_choice "required"', "required")
    elif settings.tool_choice == "none" and names:
        yield _ignored(inputs, exchange, "tool_choice", 'tool_choice "none"', "none")
    if settings.parallel_tool_calls is False and len(names) > 1:
        yield _ignored(inputs, exchange, "parallel_tool_calls", "parallel_tool_calls false", "false")


def _ignored(inputs: Observations, exchange: Exchange, parameter: str, what: str, kind: str) -> Finding:
    """What an engine is known to lack no flag can cure, so it fails only a request of the user's own."""
    engine = inputs.engine
    is_known = bool(engine.offers and not engine.can(parameter)) or (kind == "named" and parameter in engine.remedies)
    return about_parsing(
        inputs,
        exchange,
        "parameter-ignored",
        f"The engine accepts {what}, but it has no effect.",
        kind,
        severity="warning" if is_known and not exchange.is_own else "error",
        fix=engine.remedies.get(parameter, "") if is_known else "",
        parameter=parameter,
    )
