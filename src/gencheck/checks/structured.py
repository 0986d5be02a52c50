"""A JSON schema at odds with the prompt is enforced, and a cut-off reply is not reported as complete."""

import json

from gencheck.checks import prompts
from gencheck.checks.base import Check, Judgement, answered_by, finding
from gencheck.checks.prober import Probe, Prober
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding
from gencheck.records.request import Request
from gencheck.records.skips import Skip
from gencheck.scorers.observations import Observations
from gencheck.scorers.spots import text_spot

NAME = "structured"

_PROMPT = "In one plain sentence, with no JSON, say why the sky is blue."
_TOP_LEVEL = "a schema at the top level of response_format"


def ask(prober: Prober) -> None:
    routes = [route for route in prober.info.offers if prober.info.can("json_schema", route=route)]
    if not routes:
        raise Skip("the engine takes no JSON schema")
    key, *values = prober.random(NAME).sample(prompts.NOUNS, 3)
    properties = {key: {"type": "string", "enum": values}, "sure": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    plain = (Request.chat if prober.chats else Request.raw)(_PROMPT, temperature=0, max_tokens=40)
    switch = prober.chat_format and prober.chat_format.thinking_switch
    if switch and prober.info.kind != "openai" and prober.info.can("chat_template_kwargs"):
        plain = plain.but(chat_template_kwargs={switch: False})  # Or the limit would fall in the reasoning.
    probes, notes = [], {"key": key, "values": values}
    for route in routes:
        request = prober.for_route(plain.but(json_schema=schema), route)
        if request.messages or route != "openai":  # OpenAI defines response_format for chats only.
            probes += [Probe("enforced", request, notes), Probe("cut off", request.but(max_tokens=3), notes)]
    if prober.chats and prober.info.can("top_level_schema"):
        extra = {"response_format": {"type": "json_schema", "schema": schema}}
        probes.append(Probe(_TOP_LEVEL, plain.but(route="openai", extra=extra), notes))
    if not probes:
        raise Skip("the engine takes a JSON schema only with chats, and the model has no chat template")
    prober.send(NAME, probes)


def judge(inputs: Observations) -> Judgement:
    # While a model reasons, the schema does not yet apply.
    exchanges = [e for e in answered_by(inputs, NAME) if e.reply.reasoning is None and "<think>" not in e.reply.text]
    if not exchanges:
        raise Skip("the model was still reasoning at the limit")
    judgement = Judgement(f"{len(exchanges)} replies under a schema", [f for e in exchanges if (f := _problem(e))])
    is_steered = any(_bare(e) and whole.startswith(_bare(e)) for e in exchanges for whole in _allowed(e))
    return judgement.unless_shown(is_steered, "no reply got as far as the schema's object")


def _bare(exchange: Exchange) -> str:
    return "".join(exchange.reply.text.split()).removeprefix("```json").removeprefix("```").removesuffix("```")


def _allowed(exchange: Exchange) -> list[str]:
    key, values = exchange.notes["key"], exchange.notes["values"]
    fields = [(f'"{key}":{json.dumps(value)}', f'"sure":{sure}') for value in values for sure in ("true", "false")]
    return ["{" + ",".join(order) + "}" for pair in fields for order in (pair, pair[::-1])]


def _problem(exchange: Exchange) -> Finding | None:
    text, bare, allowed = exchange.reply.text, _bare(exchange), _allowed(exchange)
    spot = text_spot(exchange, 0, len(text), allowed[0])
    if bare in allowed:
        return None
    if any(whole.startswith(bare) for whole in allowed):
        if exchange.reply.finish_reason != "stop":
            return None
        return finding("finish-reason", "The engine reports a cut-off JSON reply as complete.", [exchange], spot=spot)
    if exchange.probe == "cut off":
        return None
    is_documented_only = exchange.probe == _TOP_LEVEL
    what = _TOP_LEVEL if is_documented_only else "a JSON schema"
    return finding(
        "parameter-ignored",
        f"The engine accepts {what}, but the reply does not follow it.",
        [exchange],
        severity="warning" if is_documented_only else "error",
        spot=spot,
        fix='Nest the schema as OpenAI does: "json_schema": {"schema": …}.' if is_documented_only else "",
        parameter="response_format",
    )


CHECK = Check(NAME, ("parameter-ignored:response_format",), judge, ask, needs_reference=False, needs_training=True)
