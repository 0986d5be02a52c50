"""Is each parameter obeyed? One at a time, on inputs where it must change the output."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from gencheck.checks import prompts
from gencheck.checks.base import Check, Judgement, answered_by, finding, require_low_noise
from gencheck.checks.prober import Probe, Prober, Recipe
from gencheck.records.exchange import Exchange
from gencheck.records.request import PENALTIES, Request, Route
from gencheck.records.scores import Scores
from gencheck.records.skips import Skip
from gencheck.scorers.observations import Observations
from gencheck.scorers.spots import worst_spot
from gencheck.stats import thresholds
from gencheck.stats.budget import Level
from gencheck.stats.noise import Choices
from gencheck.stats.penalties import as_requested
from gencheck.stats.sampling import Sampler, gain_without_truncation

NAME = "parameters"

# Strong enough that the reference leaves no doubt, and within OpenAI's ranges.
_PENALTIES = {"repetition_penalty": 2.0, "presence_penalty": 2.0, "frequency_penalty": 2.0}
_TRUNCATIONS = {"top_k": 2, "top_p": 0.05, "min_p": 0.7}
_LEAST_PENALTY, _FEWEST_CLOSE_CALLS = 1.5, 2  # In logits: what each of those takes off a likely token.
_HOT = 2.0
_EXTRA_TOKENS = 10
_SAME_SEED_TRIES, _DRAWS_FROM_A_BASELINE = 4, 10

ParameterTest = Callable[[Observations, list[Exchange], Level], bool | None]
"""True if the parameter was ignored, False if it was obeyed, None if the replies cannot tell."""


def story_probes(recipe: Recipe) -> list[Probe]:
    """The open prompt that the sampled requests share, and the same with a bias, which needs a token's id."""
    story = Request.raw(prompts.open_texts(recipe.random)["diary"], temperature=0, max_tokens=8)
    if not recipe.card:
        return [Probe("story", story)]
    token = recipe.card.vocabulary.encode_continuation(f" {recipe.random.choice(prompts.NOUNS)}")[0]
    biased = story.but(max_tokens=3, logit_bias={token: 100})
    return [Probe("story", story), Probe("logit_bias", biased, {"text": recipe.card.vocabulary.decode([token])})]


def ask(prober: Prober) -> None:
    for route, offered in prober.info.offers.items():
        probes = [
            Probe(name, prober.with_neutral_settings(request, route), notes)
            for name, request, notes in _requests(prober, route)
            if name in offered
        ]
        prober.send(NAME, probes)


def _requests(prober: Prober, route: Route) -> Iterator[tuple[str, Request, dict[str, object]]]:
    random, scale = prober.random(NAME), 2 if prober.deep else 1
    story_probe, *biased = prober.planned(NAME, story_probes)
    story = story_probe.request
    if ending := _surest_ending(prober, route):
        count = ending.reply.completion_tokens or prober.token_count(ending.reply.text)
        longer = ending.request.but(max_tokens=count + _EXTRA_TOKENS)
        yield "ignore_eos", longer.but(ignore_eos=True), {}
        yield "min_tokens", longer.but(min_tokens=count + _EXTRA_TOKENS - 2), {}
    yield from ((probe.name, probe.request, probe.notes) for probe in biased)
    for name, value in _PENALTIES.items():
        # A presence penalty is the weakest, so it needs the most tokens.
        tokens = scale * (56 if name == "presence_penalty" else 28)
        yield name, _most_repetitive(prober, route, name, tokens).but(max_tokens=tokens, **{name: value}), {}
    # A baseline knows only a reply's first draws, and not how much of the probability lies in the tail.
    is_on_paths = prober.recorded or prober.has_no_reference
    tries, tokens = (_DRAWS_FROM_A_BASELINE, 2) if is_on_paths else (1, 16 * scale)
    for name, value in (_TRUNCATIONS | ({"top_p": 0.001} if is_on_paths else {})).items():
        for _ in range(tries):
            # A mild temperature: top-p may act after it, and would then keep many tokens.
            request = story.but(temperature=1.3, max_tokens=tokens, seed=random.randrange(2**31), **{name: value})
            yield name, request if prober.info.can("seed", route=route) else request.but(seed=None), {}
    first, second = random.randrange(2**31), random.randrange(2**31)
    for seed in (*[first] * _SAME_SEED_TRIES, second):
        yield "seed", story.but(temperature=_HOT, max_tokens=5, seed=seed), {}
    yield "n", story.but(temperature=1.0, max_tokens=4, n=2), {}


def _sendable(prober: Prober, route: Route) -> list[Exchange]:
    return [e for e in prober.sent("agreement") if e.request.messages or prober.info.can("prompt", route=route)]


def _surest_ending(prober: Prober, route: Route) -> Exchange | None:
    ended = [exchange for exchange in _sendable(prober, route) if exchange.reply.finish_reason == "stop"]
    scored = prober.calibrated.scored(ended) if prober.calibrated else []
    if scored:
        return max(scored, key=lambda pair: pair[1].end_lead.max() - 0.1 * pair[1].count)[0]
    return min(ended, key=lambda exchange: len(exchange.reply.text), default=None)


def _most_repetitive(prober: Prober, route: Route, name: str, tokens: int) -> Request:
    """The probe whose reply the penalty would change most."""
    exchanges = _sendable(prober, route)
    if not exchanges:
        raise Skip("no chat and no prompt given as text was answered")
    scored = prober.calibrated.scored(exchanges) if prober.calibrated else []
    if not scored:
        return max(exchanges, key=lambda exchange: len(exchange.reply.text)).request
    penalised = scored[0][0].request.but(**{name: _PENALTIES[name]}).settings
    changes = [(np.minimum(as_requested(s, penalised).margins, 4) * s.usable)[:tokens].sum() for _, s in scored]
    return scored[int(np.argmax(changes))][0].request


def _stopped_anyway(inputs: Observations, exchanges: list[Exchange], level: Level) -> bool | None:
    reply, settings = exchanges[0].reply, exchanges[0].request.settings
    count = reply.completion_tokens or len(reply.token_ids or [])
    if settings.ignore_eos:
        return reply.finish_reason == "stop" and count < (settings.max_tokens or 0) - 1
    return count < (settings.min_tokens or 0) - 2 if count else None


def _bias_ignored(inputs: Observations, exchanges: list[Exchange], level: Level) -> bool | None:
    (token,) = exchanges[0].request.settings.logit_bias or {}
    return (exchanges[0].notes.get("text") or inputs.reference.text([token])).strip() not in exchanges[0].reply.text


def _penalty_ignored(inputs: Observations, exchanges: list[Exchange], level: Level) -> bool | None:
    obeying, ignoring = (inputs.scores(exchanges[0], inputs.hypothesis.but(obeys_penalties=o)) for o in (True, False))
    if obeying is None or ignoring is None:
        return None
    if not inputs.reference.has_logits:
        return _repeats_as_ever(inputs, exchanges[0], ignoring)
    rows = obeying.usable & (ignoring.top_logits[:, 0] > ignoring.end_logit)
    with_it, without = (
        Choices.of([s.only(rows)]).log_likelihoods(inputs.calibration.tolerance) for s in (obeying, ignoring)
    )
    return _by_gain(float(np.clip(without - with_it, -5, 5).sum()), level)


def _repeats_as_ever(inputs: Observations, exchange: Exchange, plain: Scores) -> bool | None:
    """Logprobs do not say how far a repetition penalty moves a logit, only that it moves a repeat back."""
    if (plain.usable & (plain.margins > inputs.calibration.tolerance)).any():
        return False

    def is_new(token: int, row: int) -> bool:
        word = inputs.reference.text([token]).strip()
        return word.isalpha() and token not in plain.output[:row] and word not in exchange.request.text

    close_calls = sum(
        token in plain.output[:row] and is_new(plain.top_ids[row, 1], row)
        for row, token in enumerate(plain.output)
        if plain.usable[row] and plain.chosen[row] - plain.top_logits[row, 1] < _LEAST_PENALTY
    )
    return True if close_calls >= _FEWEST_CLOSE_CALLS and not plain.margins[plain.usable].any() else None


def _truncation_ignored(inputs: Observations, exchanges: list[Exchange], level: Level) -> bool | None:
    draws, asked = inputs.choices(exchanges), Sampler.asked(exchanges[0].request.settings)
    return _by_gain(gain_without_truncation(draws, asked, inputs.calibration.tolerance), level) if len(draws) else None


def _by_gain(gain: float, level: Level) -> bool | None:
    """`gain` is the evidence, in nats, that the parameter was ignored."""
    return True if gain > level.nats else False if gain < -thresholds.OBEYED_NATS else None


def _seed_ignored(inputs: Observations, exchanges: list[Exchange], level: Level) -> bool | None:
    """A warm cache rounds differently and can turn a seed's draw, so one seed must give a new reply every time."""
    *same_seed, _ = texts = [exchange.reply.text for exchange in exchanges]
    if len(same_seed) < _SAME_SEED_TRIES:
        return None
    if len(set(texts)) == 1:  # Every seed gives the same reply, which only matters if it was sampled.
        return bool((inputs.choices(exchanges[:1]).margins > inputs.calibration.decisive_margin).sum() > 1) or None
    return len(set(same_seed)) == len(same_seed)


def _n_ignored(inputs: Observations, exchanges: list[Exchange], level: Level) -> bool | None:
    return not exchanges[0].reply.other_texts


_TESTS: dict[str, ParameterTest] = {
    **dict.fromkeys(("ignore_eos", "min_tokens"), _stopped_anyway),
    **dict.fromkeys(PENALTIES, _penalty_ignored),
    **dict.fromkeys(_TRUNCATIONS, _truncation_ignored),
    "logit_bias": _bias_ignored,
    "seed": _seed_ignored,
    "n": _n_ignored,
}


def judge(inputs: Observations) -> Judgement:
    groups: dict[tuple[str, str | None], list[Exchange]] = defaultdict(list)
    for exchange in answered_by(inputs, NAME):
        groups[exchange.probe, exchange.request.route].append(exchange)
    require_low_noise(inputs)
    level = inputs.budget.level(NAME, tests=len(groups))
    ignored = {key: _TESTS[key[0]](inputs, group, level) for key, group in groups.items()}
    findings = []
    for (name, route), group in groups.items():
        if ignored[name, route]:
            where = f" on its {'OpenAI' if route == 'openai' else 'own'} route" if len(inputs.engine.offers) > 1 else ""
            value = getattr(group[0].request.settings, name)
            spot = worst_spot(inputs, group) if name in PENALTIES else None
            summary = f"The engine accepts {name}{where}, but it has no effect."
            findings.append(
                finding("parameter-ignored", summary, group, spot=spot, parameter=name, value=value, route=route)
            )
    judged = {name for (name, _), result in ignored.items() if result is not None}
    refused = {e.probe for e in inputs.exchanges if e.check == NAME and not e.answered} - judged
    unclear = {name for name, _ in ignored} - judged
    absent = set(_TESTS) - judged - refused - unclear
    skipped = {"refused": refused, "too close to call": unclear, "not offered or no input for it": absent}
    notes = [f"{reason}: {', '.join(sorted(names))}" for reason, names in skipped.items() if names]
    if not judged:
        raise Skip("; ".join(notes))
    return Judgement("; ".join([", ".join(sorted(judged)), *notes]), findings)


CHECK = Check(NAME, tuple(f"parameter-ignored:{name}" for name in _TESTS), judge, ask, probes=story_probes)
