"""The weight file that the engine serves: where it is, and whether as a whole it is the source model."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gencheck.checks.base import Judgement
from gencheck.engines.transport import is_on_this_machine
from gencheck.model.gguf_file import GgufFile, is_gguf, read_gguf
from gencheck.model.hub import cached_folder, has_weights, is_path
from gencheck.model.quantisation import quantisation_in
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import GencheckError
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Evidence, Finding, Measure
from gencheck.records.precision import Precision, describe_precision
from gencheck.records.scores import Scores
from gencheck.records.skips import Inconclusive
from gencheck.scorers.base import Scorer
from gencheck.scorers.calibration import ASSUMED_PRECISION, headroom_for
from gencheck.scorers.honesty import why_unusable
from gencheck.scorers.hypothesis import NO_FAULT, changed_model
from gencheck.scorers.observations import Observations
from gencheck.scorers.replaying import most_telling
from gencheck.stats.comparison import compare
from gencheck.stats.excess import excess
from gencheck.stats.likelihood import Observed
from gencheck.stats.mismatch import compared_width, mismatch_of
from gencheck.stats.thresholds import FEWEST_TOKENS, NOISE_FLOOR

NAME = "weights as a whole"
_TOKENS = 300


def served_file(engine: EngineInfo) -> GgufFile | None:
    """If it is at hand. At the path that a remote engine names, only a file of the same size can be the same."""
    if engine.has_adapter or not is_gguf(engine.weight_file or ""):
        return None
    with suppress(GencheckError):
        file = read_gguf(Path(engine.weight_file or ""))
        # Ollama's size is that of all a model's files.
        fits = is_on_this_machine(engine.target) and file.weight_bytes <= (engine.weight_bytes or math.inf)
        return file if fits or file.weight_bytes == engine.weight_bytes else None
    return None


def checkpoint_folder(engine: EngineInfo, name: str | None) -> Path | None:
    """The same path on another machine may hold another model."""
    return None if not name or (is_path(name) and not is_on_this_machine(engine.target)) else cached_folder(name)


def served_weights(engine: EngineInfo) -> Path | None:
    """The GGUF file or the quantised checkpoint that it names, if that is at hand."""
    if file := served_file(engine):
        return file.path
    folder = None if engine.has_adapter else checkpoint_folder(engine, engine.checkpoint)
    quantisation = quantisation_in(folder) if folder and has_weights(folder) else None
    return folder if quantisation and quantisation.can_be_read else None


def precision_of(file: str) -> Precision:
    path = Path(file).expanduser()
    if is_gguf(file):
        return read_gguf(path).precision
    return (quantisation.precision if (quantisation := quantisation_in(path)) else None) or "bf16"


class BesideTheSource:
    """A few replies, replayed with the file's weights and with the source model's."""

    def __init__(self, inputs: Observations, source: Scorer, sample: Sequence[Exchange]) -> None:
        self._inputs, self._source, self._precision = inputs, source, inputs.reference.own_precision or "bf16"
        self._own = inputs.noise_rows(sample)
        self._sample = [
            exchange.model_copy(update={"reply": exchange.reply.model_copy(update={"token_ids": scores.output})})
            for exchange, scores in zip(sample, self._own, strict=True)
        ]
        source.prepare([(self._sample, each) for each in (NO_FAULT, changed_model(rounding=self._precision))])
        self._exact = [theirs.only(ours.usable) for ours, theirs in zip(self._own, self._replayed(None), strict=True)]

    @staticmethod
    def sample(inputs: Observations) -> list[Exchange]:
        """Empty until there are enough replies."""
        scored = [(exchange, inputs.rows_to_judge(scores)) for exchange, scores in inputs.scored(inputs.main_replies)]
        return most_telling(scored, _TOKENS) if sum(rows.usable.sum() for _, rows in scored) >= FEWEST_TOKENS else []

    def _replayed(self, rounding: str | None) -> list[Scores]:
        return list(filter(None, self._source.score(self._sample, changed_model(rounding=rounding))))

    @property
    def is_another_file(self) -> bool:
        """The engine is nearer to the source model than to this file."""
        by_tokens = bool(why_unusable(list(zip(self._sample, self._exact, strict=True))))
        observed = Observed(self._own, self._exact, by_tokens=by_tokens)
        gain = compare(observed, observed.logits(self._own), observed.logits(self._exact)).gain
        return gain > self._inputs.budget.level("noise", tests=1).nats

    def _as_logprobs(self, others: Sequence[Scores]) -> list[Scores]:
        tops = [(other, compared_width(other.top_ids.shape[1])) for other in others]
        return [
            replace(scores.as_answered_by(other), logprob_ids=other.top_ids[:, :k], logprobs=other.top_logits[:, :k])
            for scores, (other, k) in zip(self._exact, tops, strict=True)
        ]

    def _limit(self, precision: str) -> float:
        return headroom_for(precision) * mismatch_of(self._as_logprobs(self._replayed(precision))).noise + NOISE_FLOOR

    def judge(self) -> dict[str, Judgement]:
        """A fine-tune can lie within the rounding of every tensor, but it moves the logits further."""
        replies, limit = self._as_logprobs(self._own), self._limit(self._precision)
        level = self._inputs.budget.level("noise", tests=1)
        if not excess(replies, limit).is_over(level):
            return {}
        why = (
            "together, the tensors of the engine's weight file move the model further than "
            f"{describe_precision(self._precision)} should, as those of a fine-tune do"
        )
        if not excess(replies, max(limit, self._limit(ASSUMED_PRECISION))).is_over(level):
            return {NAME: Judgement.of_skip(Inconclusive(f"{why}; check that --model is what it was made from"))}
        evidence = Evidence(measures=[Measure(name="noise", value=mismatch_of(replies).noise, limit=limit)])
        params = {"value": 0, "kind": "changed", "tensors": []}
        return {NAME: Judgement(why, [Finding(id="weights", summary=f"T{why[1:]}.", params=params, evidence=evidence)])}
