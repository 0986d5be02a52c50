"""A run against a baseline: after each fork, the engine is put back on the recorded path."""

import math
import re
from functools import cached_property
from pathlib import PurePath

from gencheck.checks import agreement
from gencheck.checks.path import broken_off_the_path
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
_FIRST_TOKENS, _LATER_TOKENS, _SCRIPT_TOKENS, _PAST_THE_END = 48, 12, 32, 16
_STRIDE = 8
# Far more evidence than a verdict needs. Walking on would only take long.
_HOPELESS_NATS, _ROUNDS_TO_NAME_A_CAUSE = 25, 3
_FILE_SUFFIXES = re.compile(r"([-_.:](gguf|i?q\d\w*|b?fp?\d+|awq|gptq|latest))+$")


def _is_hopeless(evidence: Evidence) -> bool:
    return excess_nats(evidence.choices(evidence.ordinary), evidence.allowance.outer_limit) > _HOPELESS_NATS


def _bare_name(model: str) -> str:
    return _FILE_SUFFIXES.sub("", PurePath(model).name.lower())


class BaselineSide(ModelSide):
    def __init__(self, options: Options, listener: Listener) -> None:
        super().__init__(options, listener)
        self.baseline = load_baseline(options.baseline or "")
        self._scorer = BaselineScorer(self.baseline, f"the baseline {options.baseline}, from {self.baseline.source}")
        # A trusted engine's name for its model may be any alias.
        is_named = self.baseline.has_real_ids or re.fullmatch(r"[\w.-]+/[\w.-]+", self.baseline.model)
        if options.model and is_named and _bare_name(options.model) != _bare_name(self.baseline.model):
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
            made = self._send(probing, probes)
            evidence = self._evidence(probing)
            if turn == 0:
                self._require_the_same_tokenizer(made)
                if broken_off_the_path(evidence):
                    return
            if turn + 1 >= _ROUNDS_TO_NAME_A_CAUSE and _is_hopeless(evidence):
                return

    def _send(self, probing: Probing, probes: list[Probe]) -> list[Exchange]:
        made = []
        for probe, exchange in zip(probes, probing.send(agreement.NAME, probes), strict=True):
            if exchange.request.messages == probe.request.messages:
                made.append(exchange)
            else:  # The server turned out to take chats only, and got a raw prompt as one.
                probing.exchanges.remove(exchange)
        self._scorer.score(made)
        for probe in probes:  # A refused start is not tried again.
            self._scorer.covered[probe.notes["path"]].add(probe.notes["row"])
        return made

    def _evidence(self, probing: Probing) -> Evidence:
        ends = self._scorer.end_tokens
        return Evidence(probing.exchanges, probing.info, self._scorer, self.options.precision, end_tokens=ends)

    def _round(self, probing: Probing) -> list[Probe]:
        """Every path's first start comes before any second one, in case the round is cut short."""
        starts = [
            (rank, index, row)
            for index, path in enumerate(self.baseline.paths)
            for rank, row in enumerate(self._starts(probing, index, path))
        ]
        return [self._probe(probing, index, row) for _, index, row in sorted(starts)]

    def _starts(self, probing: Probing, index: int, path: RecordedPath) -> list[int]:
        info, covered = probing.info, self._scorer.covered[index]
        if info.can("prompt_ids") and path.prompt_ids:
            rows = list(range(len(path.top_ids)))
        elif info.can("prompt") and path.prompt:
            rows = path.resumable
        else:
            rows = [0] if info.can("messages") and path.messages else []
        open_rows = [row for row in rows if row not in covered and row < self.baseline.tokens_of(path)]
        if not info.slow_to_launch:
            return open_rows[:1]
        starts: list[int] = []
        for row in open_rows:
            if not starts or row >= starts[-1] + _STRIDE or row - 1 in covered:
                starts.append(row)
        return starts

    def _probe(self, probing: Probing, index: int, row: int) -> Probe:
        path = self.baseline.paths[index]
        left, most = len(path.top_ids) - row, _LATER_TOKENS if row else _FIRST_TOKENS
        limit = left + _PAST_THE_END if self.baseline.ends(path) and left <= most else min(left, most)
        request = Request(
            settings=Settings(temperature=0, max_tokens=_SCRIPT_TOKENS if probing.info.slow_to_launch else limit)
        )
        if row == 0 and path.messages and probing.info.can("messages"):
            request.messages = path.messages
        else:
            prefix = path.ids[:row]
            request.prompt = (path.prompt or "") + self._scorer.text(prefix)
            if (row or not probing.info.can("prompt")) and path.prompt_ids and probing.info.can("prompt_ids"):
                request.prompt_ids = path.prompt_ids + prefix
        return Probe(path.name, request, {"path": index, "row": row})

    def _require_the_same_tokenizer(self, exchanges: list[Exchange]) -> None:
        """Judged on plain prompts, where a template or a BOS token cannot be what differs."""
        differs, offsets = [], set()
        for exchange in exchanges:
            path, reply = self.baseline.paths[exchange.notes["path"]], exchange.reply
            if path.messages or "<" in (path.prompt or "") or not path.prompt_ids or exchange.is_resumed:
                continue
            if reply.prompt_ids:
                differs.append(len(set(reply.prompt_ids) & set(path.prompt_ids)) < len(set(path.prompt_ids)) / 2)
            elif reply.prompt_tokens:
                differs.append(abs(reply.prompt_tokens - len(path.prompt_ids)) > 1)
                offsets.add(reply.prompt_tokens - len(path.prompt_ids))
        # The same offset everywhere is only another way to count.
        if len(differs) > 1 and sum(differs) >= 0.5 * len(differs) and len(offsets) != 1:
            raise self._other_model("the engine has another tokenizer")
