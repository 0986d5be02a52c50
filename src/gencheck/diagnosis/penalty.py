"""A repetition penalty that the request did not ask for. It reuses the logits in hand."""

from dataclasses import replace

from gencheck.diagnosis.trial import Cause, Trial
from gencheck.records.exchange import Exchange
from gencheck.records.request import NEUTRAL, PENALTIES
from gencheck.stats.penalties import REACHES, PenaltyFit, fit_penalty

_SMALLEST = 0.004


def _fit(trial: Trial, name: str, exchanges: list[Exchange], *, final: bool = False) -> PenaltyFit:
    unset = [exchange for exchange in exchanges if getattr(exchange.request.settings, name) is None]
    (replies,) = trial.scores([trial.current], unset or exchanges)
    return fit_penalty(replies, name, REACHES if final or trial.is_blatant else REACHES[::3], with_interval=final)


def _cause(trial: Trial, name: str, fit: PenaltyFit) -> Cause:
    words = name.replace("_", " ")
    is_set = all(getattr(exchange.request.settings, name) is not None for exchange in trial.exchanges)
    cause = Cause(
        "repetition-penalty",
        f"The engine applies a {words} of {fit.value:.2f} that was not asked for, over {fit.penalty.reach}.",
        lambda base: base.but(hidden_penalty=fit.penalty, penalty_is_forced=is_set),
        {"value": round(fit.value, 3), "low": round(fit.low, 3), "high": round(fit.high, 3), "parameter": name},
        "error" if is_set else "warning",
        "engine" if is_set else "settings",
        curve=fit.curve,
        refit=lambda again: _cause(again, name, _fit(again, name, again.exchanges, final=True)),
    )
    declared = trial.card.sampling_defaults.get(name) if trial.card else None
    if declared and abs(declared - fit.value) < 0.03 and not is_set:
        summary = f"The engine applies the {words} of {declared:g} that the model's generation_config.json declares."
        return replace(cause, summary=summary, severity="info", blame="model")
    return cause


def propose(trial: Trial) -> list[Cause]:
    if not trial.evidence.reference.has_logits:
        return []
    fits = {name: _fit(trial, name, trial.choosing) for name in PENALTIES}
    return trial.best_of([_cause(trial, n, fit) for n, fit in fits.items() if fit.value > NEUTRAL[n] + _SMALLEST])
