"""Stage 1: does the engine render tools, calls, results and reasoning as the model's own template does?

Its rendering route tells best, then its token counts, then the replay.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal

from gencheck.checks.base import finding
from gencheck.checks.chat.parts import lacking, parts_of
from gencheck.checks.chat.probes import CALLS, OLD_REASONING, RESULTS, TOOLS
from gencheck.checks.chat.replay import fits_better, is_far_off, replayable, with_prompt_of
from gencheck.model.markup import TAG, without_date, words
from gencheck.model.template import TemplateRefuses
from gencheck.records.chat_format import ChatFormat
from gencheck.records.exchange import Exchange, Rendering
from gencheck.records.finding import Finding, PromptDifference
from gencheck.records.request import Request
from gencheck.scorers.measuring import exceeds_noise
from gencheck.scorers.observations import Observations
from gencheck.scorers.spots import worst_spot
from gencheck.stats import thresholds
from gencheck.stats.budget import Level

Size = Literal["none", "harmless", "small", "large"]

# Engines add and drop these as they pass a tool through their own types.
_JSON_WORDS = {"true", "false", "null", "none", "strict"}
_MOST_TRIED = 4
_HARMLESS = "The engine renders this chat with other spacing, quotes or order of keys than the model's template"


def engines_prompt(inputs: Observations, exchange: Exchange) -> str | None:
    return _without_bos(inputs, _engines_whole_prompt(inputs, exchange))


def models_prompt(inputs: Observations, exchange: Exchange) -> str | None:
    return _without_bos(inputs, _models_whole_prompt(inputs, exchange))


def _without_bos(inputs: Observations, prompt: str | None) -> str | None:
    """For comparing: some engines add it only as they tokenise."""
    return prompt and prompt.removeprefix(_format(inputs).bos_token)


def _engines_whole_prompt(inputs: Observations, exchange: Exchange) -> str | None:
    reply, card = exchange.reply, inputs.card
    return reply.rendered_prompt or (card.vocabulary.decode(reply.prompt_ids) if card and reply.prompt_ids else None)


def _models_whole_prompt(inputs: Observations, exchange: Exchange) -> str | None:
    """Spelled as the engine's is: decoding may move a space."""
    request, card = exchange.request, inputs.card
    text: str | None = exchange.notes.get("prompt")
    with suppress(TemplateRefuses):
        text = text or (
            card.render(request.messages, request.template_arguments) if card and request.messages else None
        )
    if text and card and exchange.reply.prompt_ids and not exchange.reply.rendered_prompt:
        text = card.vocabulary.decode(card.vocabulary.encode(text))
    return text


def _format(inputs: Observations) -> ChatFormat:
    return inputs.chat_format or ChatFormat()


def rendering_of(inputs: Observations, exchange: Exchange) -> Rendering | None:
    seen = _engines_whole_prompt(inputs, exchange)
    if not exchange.request.messages or not (prompt := seen or _models_whole_prompt(inputs, exchange)):
        return None
    dropped = lacking(parts_of(exchange.request, _format(inputs).reasoning), None, prompt)
    return Rendering(prompt=prompt, is_engines=bool(seen), dropped=dropped)


def judge_prompts(inputs: Observations, exchanges: Sequence[Exchange], level: Level) -> list[Finding]:
    by_id = {exchange.id: exchange for exchange in exchanges}
    shown = [e for e in exchanges if engines_prompt(inputs, e) and "shorter" not in e.notes]
    findings = [made for exchange in shown if (made := _by_text(inputs, exchange))]
    pairs = [(by_id[e.notes["shorter"]], e) for e in exchanges if e.notes.get("shorter") in by_id]
    findings += [made for pair in pairs if (made := _by_growth(inputs, *pair))]
    if any(made.severity == "error" for made in findings):
        return [made for made in findings if made.severity == "error"]
    _raise_if_the_output_changes(inputs, findings, by_id, level)
    hidden = [e for e in exchanges if not engines_prompt(inputs, e) and "shorter" not in e.notes]
    return findings + _by_replay(inputs, hidden, level)


def _finding(summary: str, exchange: Exchange, part: str, **fields: Any) -> Finding:
    return finding("chat-template", summary, [exchange], part=part, **fields)


def _listed(kinds: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(kinds[:-1]), kinds[-1])))


def _dropped(exchange: Exchange, kinds: Sequence[str], **fields: Any) -> Finding:
    summary = f"The engine leaves {_listed(kinds)} out of the prompt; the model's template does not."
    return _finding(summary, exchange, kinds[0], kind="dropped", **fields)


def _added(inputs: Observations, exchange: Exchange, kinds: Sequence[str]) -> Finding:
    if OLD_REASONING not in kinds:
        summary = f"The engine renders {_listed(kinds)}, for which the model's template has no place."
        return _finding(summary, exchange, kinds[0], kind="added", severity="info")
    summary = "The engine keeps the reasoning of earlier turns in the prompt; the model's template drops it."
    made = _finding(summary, exchange, OLD_REASONING, kind="kept")
    if switch := _format(inputs).history_switch:
        made.severity, made.blame = "warning", "settings"
        made.fix = inputs.engine.remedies.get(OLD_REASONING, f"See whether the engine sets the template's {switch}.")
    return made


def _by_text(inputs: Observations, exchange: Exchange) -> Finding | None:
    seen, expected = engines_prompt(inputs, exchange) or "", models_prompt(inputs, exchange)
    parts = parts_of(exchange.request, _format(inputs).reasoning)
    if expected is None:
        return None if inputs.chat_format else _without_a_model(exchange, lacking(parts, None, seen))
    size = _size(expected, seen, is_dated=_format(inputs).is_dated)
    if size == "none":
        return None
    if size != "harmless" and (kinds := lacking(parts, expected, seen)):
        made = _dropped(exchange, kinds)
    elif size != "harmless" and (kinds := lacking(parts, seen, expected)):
        made = _added(inputs, exchange, kinds)
    elif size != "harmless" and (inputs.hypothesis.edits or inputs.excluded):
        return None  # Plain chats show the same, and the cause is named there.
    elif size == "large":
        summary = "The engine renders a chat with tools or reasoning differently from the model's own template."
        made = _finding(summary, exchange, "wording")
    elif size == "small":
        made = _a_few_words(exchange, expected, seen)
    else:
        made = _finding(f"{_HARMLESS}, which is harmless here.", exchange, "spacing", severity="info")
    made.evidence.prompts = PromptDifference(expected=expected, seen=seen)
    return made


def _a_few_words(exchange: Exchange, expected: str, seen: str) -> Finding:
    lost = _counted(expected) - _counted(seen)
    summary, fix = "The engine's prompt differs from the model's own in a few words or tags.", ""
    if lost and lost.keys() <= set(words(schemas := json.dumps(exchange.request.tools))):
        spelled = dict.fromkeys(word for word in re.findall(r"[^\W_]+", schemas) if word.lower() in lost)
        summary = f"The engine leaves parts of the tools' schemas out of the prompt: {', '.join(spelled)}."
        fix = "If the model needs these, repeat them in the tool's description."
    return _finding(summary, exchange, "words", severity="warning", fix=fix)


def _counted(text: str) -> Counter[str]:
    return Counter(word for word in words(text) if word not in _JSON_WORDS)


def _size(expected: str, seen: str, *, is_dated: bool) -> Size:
    if expected == seen or (is_dated and _is_only_the_date(expected, seen)):
        return "none"
    ours, theirs = (_counted(without_date(text, " ") if is_dated else text) for text in (expected, seen))
    if ((ours - theirs) + (theirs - ours)).total() > thresholds.MOST_WORDS_IN_A_SMALL_DIFFERENCE:
        return "large"
    return "small" if ours - theirs or TAG.findall(expected) != TAG.findall(seen) else "harmless"


def _is_only_the_date(expected: str, seen: str) -> bool:
    ours, theirs = expected.split("\n"), seen.split("\n")
    differing = [pair for pair in zip(ours, theirs, strict=False) if pair[0] != pair[1]]
    return len(ours) == len(theirs) and len(differing) == 1 and without_date(expected) == without_date(seen)


def _without_a_model(exchange: Exchange, kinds: list[str]) -> Finding | None:
    """A model's own template may well drop the others."""
    if RESULTS not in kinds or TOOLS in kinds:
        return None
    summary = "The prompt lacks the results of tools. Add --model to learn whether the model's template drops them too."
    return _finding(summary, exchange, RESULTS, kind="dropped", severity="warning", blame="unknown")


def growth(shorter: Exchange, longer: Exchange) -> bool:
    counts = shorter.reply.prompt_tokens or 0, longer.reply.prompt_tokens or 0
    return not all(counts) or counts[1] - counts[0] >= thresholds.FEWEST_GROWN_TOKENS


def _by_growth(inputs: Observations, shorter: Exchange, longer: Exchange) -> Finding | None:
    part, grows = longer.notes["part"], growth(shorter, longer)
    if "prompt_tokens" not in longer.notes or "prompt_tokens" not in shorter.notes:
        return _without_a_model(longer, [] if grows else [part])
    expected = longer.notes["prompt_tokens"] - shorter.notes["prompt_tokens"]
    if grows == (expected >= thresholds.FEWEST_GROWN_TOKENS) or not longer.reply.prompt_tokens:
        return None
    made = _added(inputs, longer, [part]) if grows else _dropped(longer, [part])
    made.exchanges.append(shorter.id)
    made.evidence.notes.append(
        f"With 20 more words there, its prompt goes from {shorter.reply.prompt_tokens} to {longer.reply.prompt_tokens} "
        f"tokens; the model's from {shorter.notes['prompt_tokens']} to {longer.notes['prompt_tokens']}."
    )
    return made


def _raise_if_the_output_changes(
    inputs: Observations, findings: list[Finding], by_id: dict[str, Exchange], level: Level
) -> None:
    harmless = [made for made in findings if made.params["part"] == "spacing"]
    replies = replayable(inputs, [by_id[made.exchanges[0]] for made in harmless])
    if replies and fits_better(inputs, [with_prompt_of(inputs, e, e.request) for e in replies], replies, level):
        for made in harmless:
            made.severity, made.summary = "warning", f"{_HARMLESS}, and the replay shows that this changes the output."


def _without_a_part(request: Request) -> Iterator[tuple[str, Request]]:
    messages = request.messages or []
    if request.tools:
        yield TOOLS, request.but(tools=None)
    if any(message.role == "tool" for message in messages):
        emptied = [m.model_copy(update={"content": "", "parts": None}) if m.role == "tool" else m for m in messages]
        yield RESULTS, request.but(messages=emptied)
        yield RESULTS, request.but(messages=[message for message in messages if message.role != "tool"])
    if any(message.tool_calls for message in messages):
        yield CALLS, request.but(messages=[message.model_copy(update={"tool_calls": None}) for message in messages])


def _by_replay(inputs: Observations, exchanges: list[Exchange], level: Level) -> list[Finding]:
    """For an engine that does not show its prompt."""
    miscounted = [exchange for exchange in exchanges if inputs.has_other_prompt(exchange)]
    uncounted = [e for e in exchanges if not e.request.is_plain and not e.reply.prompt_tokens]
    replies = replayable(inputs, [*miscounted, *uncounted])
    is_off = bool(replies) and not inputs.calibration.is_too_noisy and exceeds_noise(inputs, replies, level)
    for exchange in [*replies, *miscounted][:_MOST_TRIED]:
        for part, request in _without_a_part(exchange.request):
            if _is_rendered_as(inputs, exchange, request, level, by_count=part == TOOLS, by_replay=is_off):
                return [_dropped(exchange, [part])]
    if not miscounted:
        return []
    exchange, card = miscounted[0], inputs.reference.card
    counts = f"{exchange.reply.prompt_tokens} prompt tokens for {len(card.prompt_ids(exchange.request)) if card else 0}"
    summary = f"The engine renders tools or reasoning otherwise than the model's template: {counts}."
    made = _finding(summary, exchange, "length", severity="info")
    if is_off:
        made.severity = "error" if is_far_off(inputs, replies, level) else "warning"
        made.summary += " The replay shows that this changes the output."
        made.exchanges, made.evidence.spot = [e.id for e in replies], worst_spot(inputs, replies)
    return [made]


def _is_rendered_as(
    inputs: Observations, exchange: Exchange, request: Request, level: Level, *, by_count: bool, by_replay: bool
) -> bool:
    """Only the tools are so long that a count which fits cannot be chance."""
    other = exchange.model_copy(update={"request": request})
    if inputs.has_other_prompt(other):
        return False
    if by_count and inputs.has_other_prompt(exchange):
        return True
    if not by_replay or not replayable(inputs, [exchange]):
        return False
    other = with_prompt_of(inputs, exchange, request)
    return fits_better(inputs, [exchange], [other], level) and not exceeds_noise(inputs, [other], level)
