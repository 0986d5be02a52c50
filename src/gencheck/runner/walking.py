"""A run against a baseline: after each fork, the engine is put back on the recorded path."""

import math
from functools import cached_property
from pathlib import PurePath

from gencheck.checks import agreement, text
from gencheck.checks.probing import Probe, Probing
from gencheck.records.baseline import RecordedPath, load_baseline
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange
from gencheck.records.request import Request, Settings
from gencheck.runner.model_side import ModelSide
from gencheck.runner.options import Options
from gencheck.scorers.evidence import Evidence
from gencheck.scorers.recorded import BaselineScorer
from gencheck.stats.noise import excess_nats

MOST_ROUNDS, MOST_SCRIPT_ROUNDS, MOST_LAUNCHES = 16, 3, 24
_FIRST_TOKENS, _LATER_TOKENS, _PAST_THE_END = 32, 12, 16
_STRIDE = 8
# Far more evidence than a verdict needs. Walking on would only take long.
_HOPELESS_NATS, _ROUNDS_TO_NAME_A_CAUSE = 25, 3


class BaselineSide(ModelSide):
    def __init__(self, options: Options, listener: Listener) -> None:
        super().__init__(options, listener)
        self.baseline = load_baseline(options.baseline or "")
        self._scorer = BaselineScorer(self.baseline, f"the baseline {options.baseline}, from {self.baseline.source}")
        if options.model and PurePath(options.model).name != PurePath(self.baseline.model).name:
            raise self._other_model(f"--model is {options.model}")

    @property
    def model_name(self) -> str:
        return self.baseline.model

    @cached_property
    def card(self) -> None:
        return None

    def start(self, engine: EngineInfo) -> None:
        theirs, ours = engine.parameters, self.baseline.parameters
        # Some converters store a tied output layer twice, which adds up to a third.
        if theirs and ours and not 0.97 < theirs / ours < 1.4:
            raise self._other_model(f"the engine's model has {theirs:,} parameters, not {ours:,}")

    def scorer(self) -> BaselineScorer:
        return self._scorer

    def _other_model(self, why: str) -> GencheckError:
        return GencheckError(
            f"{self.options.baseline} is a baseline of {self.baseline.model}, but {why}; record one for this model."
        )

    def walk(self, probing: Probing) -> None:
        info, launches = probing.info, 0
        for turn in range(MOST_SCRIPT_ROUNDS if info.slow_to_launch else MOST_ROUNDS):
            probes = self._round(probing)
            if info.largest_batch:
                probes = probes[: (MOST_LAUNCHES - launches) * info.largest_batch]
                launches += math.ceil(len(probes) / info.largest_batch)
            if not probes:
                return
            made = probing.send(agreement.NAME, probes)
            self._scorer.score(made)
            for exchange in made:  # A refused start is not tried again.
                self._scorer.covered[exchange.notes["path"]].add(exchange.notes["row"])
            if turn + 1 >= _ROUNDS_TO_NAME_A_CAUSE and self._is_hopeless(probing):
                return
            if turn == 0:
                self._require_the_same_tokenizer(made)
                if any(found.id == "constant-token" for found in text.beyond_doubt(Evidence(made, probing.info))):
                    return

    def _round(self, probing: Probing) -> list[Probe]:
        """Every path's first start comes before any second one, in case the round is cut short."""
        starts = [
            (rank, index, row)
            for index, path in enumerate(self.baseline.paths)
            for rank, row in enumerate(self._starts(probing, index, path))
        ]
        return [self._probe(probing, index, row) for _, index, row in sorted(starts)]

    def _is_hopeless(self, probing: Probing) -> bool:
        evidence = Evidence(probing.exchanges, probing.info, self._scorer, self.options.precision)
        return excess_nats(evidence.choices(evidence.ordinary), evidence.allowance.outer_limit) > _HOPELESS_NATS

    def _starts(self, probing: Probing, index: int, path: RecordedPath) -> list[int]:
        info, covered = probing.info, self._scorer.covered[index]
        takes_ids = info.can("prompt_ids") and path.prompt_ids
        rows = range(len(path.top_ids)) if takes_ids else path.resumable if info.can("prompt") and path.prompt else [0]
        open_rows = [row for row in rows if row not in covered and (row < len(path.top_ids) - 1 or self._ends(path))]
        if path.prompt is None and not info.can("messages"):
            return []
        if not info.slow_to_launch:
            return open_rows[:1]
        starts: list[int] = []
        for row in open_rows:
            if not starts or row >= starts[-1] + _STRIDE or row - 1 in covered:
                starts.append(row)
        return starts

    def _ends(self, path: RecordedPath) -> bool:
        return path.top_ids[-1][0] in self.baseline.end_tokens

    def _probe(self, probing: Probing, index: int, row: int) -> Probe:
        path = self.baseline.paths[index]
        left, most = len(path.top_ids) - row, _LATER_TOKENS if row else _FIRST_TOKENS
        limit = left + _PAST_THE_END if self._ends(path) and left <= most else min(left, most)
        request = Request(
            settings=Settings(temperature=0, max_tokens=_FIRST_TOKENS if probing.info.slow_to_launch else limit)
        )
        if row == 0 and path.messages and probing.info.can("messages"):
            request.messages = path.messages
        else:
            prefix = [ids[0] for ids in path.top_ids[:row]]
            request.prompt = (path.prompt or "") + self._scorer.text(prefix)
            if row and path.prompt_ids and probing.info.can("prompt_ids"):
                request.prompt_ids = path.prompt_ids + prefix
        return Probe(path.name, request, {"path": index, "row": row})

    def _require_the_same_tokenizer(self, exchanges: list[Exchange]) -> None:
        """Judged on plain prompts, where a template or a BOS token cannot be what differs."""
        differs = []
        for exchange in exchanges:
            path, reply = self.baseline.paths[exchange.notes["path"]], exchange.reply
            if (
                path.messages is None
                and "<" not in (path.prompt or "")
                and path.prompt_ids
                and not exchange.notes["row"]
            ):
                if reply.prompt_ids:
                    differs.append(len(set(reply.prompt_ids) & set(path.prompt_ids)) < len(set(path.prompt_ids)) / 2)
                elif reply.prompt_tokens:
                    differs.append(abs(reply.prompt_tokens - len(path.prompt_ids)) > 1)
        if len(differs) > 1 and sum(differs) >= 0.5 * len(differs):
            raise self._other_model("the engine has another tokenizer")
