"""A repetition penalty that the request did not ask for. It reuses the logits in hand."""

from dataclasses import replace

from gencheck.causes.search_round import Cause, SearchRound
from gencheck.records.exchange import Exchange
from gencheck.records.request import NEUTRAL, PENALTIES
from gencheck.scorers.honesty import share_chosen
from gencheck.scorers.hypothesis import Hypothesis
from gencheck.stats.penalties import REACHES, PenaltyFit, fit_penalty
from gencheck.stats.thresholds import SAME_PENALTY

_SMALLEST = 0.004


def _fit(search: SearchRound, name: str, exchanges: list[Exchange], *, final: bool = False) -> PenaltyFit:
    unset = [exchange for exchange in exchanges if getattr(exchange.request.settings, name) is None]
    (replies,) = search.scores([search.current], unset or exchanges)
    return fit_penalty(
        replies,
        name,
        REACHES if final or search.has_logprobs or search.is_far_off else REACHES[::3],
        with_interval=final,
    )


def _cause(search: SearchRound, name: str, fit: PenaltyFit) -> Cause:
    words = name.replace("_", " ")
    is_set = all(getattr(exchange.request.settings, name) is not None for exchange in search.exchanges)
    cause = Cause(
        "repetition-penalty",
        f"The engine applies a {words} of {fit.value:.2f} that was not asked for, over {fit.penalty.reach}.",
        Hypothesis(hidden_penalty=fit.penalty, penalty_is_forced=is_set),
        {"value": round(fit.value, 3), "low": round(fit.low, 3), "high": round(fit.high, 3), "parameter": name},
        "error" if is_set else "warning",
        "engine" if is_set else "settings",
        curve=fit.curve,
    )
    declared = search.card.sampling_defaults.get(name) if search.card else None
    if declared and abs(declared - fit.value) < SAME_PENALTY and not is_set:
        summary = f"The engine applies the {words} of {declared:g} that the model's generation_config.json declares."
        return replace(cause, summary=summary, severity="info", blame="model")
    return cause


def refit(search: SearchRound, cause: Cause) -> Cause:
    name = cause.params["parameter"]
    return _cause(search, name, _fit(search, name, search.exchanges, final=True))


def propose(search: SearchRound) -> list[Cause]:
    if not search.inputs.reference.has_logits:
        return []
    if search.is_quiet and share_chosen(search.inputs.noise_rows(search.exchanges)) == 1:
        return []
    fits = {name: _fit(search, name, search.choosing) for name in PENALTIES}
    return search.best_of([_cause(search, n, fit) for n, fit in fits.items() if fit.value > NEUTRAL[n] + _SMALLEST])
