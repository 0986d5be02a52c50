"""The prompt cache: cold, repeated, extended, with a middle part removed, and after an aborted stream."""

import math
from functools import partial

from gencheck.checks import prompts
from gencheck.checks.base import Check, Judgement, answered_by, finding, require_low_noise
from gencheck.checks.prober import Probe, Prober, Recipe
from gencheck.checks.recall import Recall
from gencheck.records.exchange import CONTROL, Reply
from gencheck.records.finding import Measure
from gencheck.records.request import Request
from gencheck.records.skips import Inconclusive, Skip
from gencheck.scorers.measuring import exceeds_noise
from gencheck.scorers.observations import Observations
from gencheck.scorers.spots import worst_spot
from gencheck.stats.budget import LIKELIER, binomial_tail
from gencheck.stats.noise import overall_noise

NAME = "cache"

_TOKENS, _ROOM_TO_EXTEND = 28, 96
# Engines cache whole blocks, of up to 128 tokens unless they say otherwise.
_PROMPT_TOKENS, _FEWEST_SENTENCES, _TOKENS_A_SENTENCE = 3 * 128 + 16, 3, 16
_COLD, _ABORTED, _AFTER_AN_ABORT = "cold", "aborted", "after an aborted stream"
# A hit covers most of the prompt, not just the opening that all chats share. Ollama reports only the time: its hits
# take under 0.15 of a cold prompt's, and its misses over 0.95.
_SHARE_OF_A_HIT, _TIME_OF_A_HIT = 0.5, 0.25


def probes(recipe: Recipe, wanted: int = _PROMPT_TOKENS, context: int | None = None) -> list[Probe]:
    made, limits = [], filter(None, (context, recipe.card.context_length if recipe.card else None))
    tokens = min((wanted, *(limit - _TOKENS - _ROOM_TO_EXTEND for limit in limits)))
    for _ in range(3 if recipe.deep else 1):
        recall = Recall(recipe.random, items=9, unique=not recipe.is_for_a_baseline)
        card, estimate = recipe.card, tokens // _TOKENS_A_SENTENCE - 4
        fitting = recall.sentences_within(card.count_tokens, tokens) if card else estimate
        count = max(_FEWEST_SENTENCES, fitting)
        sentences, middle = recall.sentences(count + 2), count // 2
        others = "\n".join([recall.lines[0], *prompts.numbered_list(recipe.random, 9)[1:]])
        without_a_middle = " ".join([*sentences[:middle], *sentences[middle + 3 :]])
        texts = {
            _COLD: recall.prompt(count),
            "repeated": recall.prompt(count),
            "extended": recall.prompt(count + 2),
            "with a middle part removed": recall.opening + without_a_middle + recall.question,
            "with a middle part changed": recall.prompt(count).replace("\n".join(recall.lines), others),
            "with another ending": recall.body(count + 1) + " The next morning,",
        }
        # The longest prompt is a cold one, or a fault that comes with length would pass for the cache's.
        made.append(Probe(_COLD, Request.raw(f"My {recall.prompt(count + 3)}", temperature=0, max_tokens=_TOKENS)))
        requests = {name: Request.raw(text, temperature=0, max_tokens=_TOKENS) for name, text in texts.items()}
        requests[_ABORTED] = requests["with another ending"].but(stream=True, abort_after=3)
        requests[_AFTER_AN_ABORT] = requests["extended"]
        made += [Probe(name, request) for name, request in requests.items()]
    return made


def ask(prober: Prober) -> None:
    info = prober.info
    if info.slow_to_launch:
        raise Skip("a script keeps no cache between launches")
    wanted = max(_PROMPT_TOKENS, 2 * (info.cache_block or 0) + _TOKENS)
    planned = prober.planned(NAME, partial(probes, wanted=wanted, context=info.context_limit))
    if prober.recorded and prober.token_count(planned[0].request.text) > (info.context_limit or math.inf):
        raise Skip("the baseline's prompts for it do not fit the engine's context")
    route = prober.with_neutral_settings(planned[0].request).route
    for probe in planned:
        if info.can("stream", route=route) or probe.name not in (_ABORTED, _AFTER_AN_ABORT):
            before = prober.engine.cache_counts()
            request = prober.to_compare(prober.with_neutral_settings(probe.request, route))
            notes = {CONTROL: True} if prober.has_no_reference and probe.name == _COLD else {}
            reply = prober.send_one(NAME, probe.name, request, **notes).reply
            if (
                before
                and reply.cached_tokens is None
                and reply.prompt_tokens
                and (after := prober.engine.cache_counts())
            ):
                of_other_clients = max(0, after[1] - before[1] - reply.prompt_tokens)  # All of them may have hit.
                reply.cached_tokens = int(max(0, after[0] - before[0] - of_other_clients))


def _was_a_hit(reply: Reply, cold: Reply) -> bool:
    if reply.cached_tokens is not None:
        return reply.cached_tokens >= _SHARE_OF_A_HIT * (cold.prompt_tokens or math.inf)
    return (reply.prompt_seconds or math.inf) < _TIME_OF_A_HIT * (cold.prompt_seconds or 0)


def judge(inputs: Observations) -> Judgement:
    exchanges = [exchange for exchange in answered_by(inputs, NAME) if not exchange.request.abort_after]
    require_low_noise(inputs, in_every_reply=False)
    cold = [exchange for exchange in exchanges if exchange.probe == _COLD]
    warm = [exchange for exchange in exchanges if exchange.probe != _COLD]
    level = inputs.budget.level(NAME, tests=len(exchanges) + 2)
    if not cold or not warm:
        raise Skip("the engine did not answer both with a cold cache and with a warm one")
    inputs.scored(exchanges)  # In one sweep.
    if any(exceeds_noise(inputs, group, level) for group in (cold, *([exchange] for exchange in cold))):
        raise Inconclusive("the engine is wrong on its prompt even with a cold cache")
    bad = [exchange for exchange in warm if exceeds_noise(inputs, [exchange], level)]
    # A broken cache spoils some of the main replies too. A broken replica spoils as many here as there.
    if (share := inputs.calibration.intermittent_share) and binomial_tail(
        len(bad), len(warm), share
    ) > LIKELIER.p_value:
        raise Skip("some replies are wrong whatever is asked")
    hits = sum(_was_a_hit(exchange.reply, cold[-1].reply) for exchange, _ in inputs.scored(warm))
    checked = f"{len(warm)} requests that share a prefix with an earlier one, of which {hits} hit the cache"
    if not bad and not exceeds_noise(inputs, warm, level):
        is_reported = any(e.reply.cached_tokens is not None or e.reply.prompt_seconds for e in warm)
        why = "none of its requests hit the cache" if is_reported else "the engine does not report cache hits"
        return Judgement(checked).unless_shown(hits, why)
    involved = bad or warm
    when = ", ".join(dict.fromkeys(exchange.probe for exchange in bad)) or "reused"
    scale = overall_noise(inputs.choices(involved))
    problem = finding(
        "cache",
        f"The engine is right on a new prompt, but wrong when it comes again ({when}).",
        [*involved, *cold],
        spot=worst_spot(inputs, involved),
        measures=[Measure(name="noise with a warm cache", value=scale, limit=inputs.calibration.tolerance)],
        value=round(scale, 3),
    )
    return Judgement(checked, [problem])


CHECK = Check(NAME, ("cache",), judge, ask, probes=probes, explains_intermittent_faults=True)
