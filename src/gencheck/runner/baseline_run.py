"""A run against a baseline: after each fork, the engine is asked to resume from the recorded text."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import PurePath

from gencheck.checks import baseline, drift, main_probes, regressions
from gencheck.checks.base import Check
from gencheck.checks.prober import Probe, Prober, Recorded
from gencheck.checks.table import named
from gencheck.records.baseline import RecordedPath, load_baseline
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import GencheckError
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding
from gencheck.records.precision import Precision
from gencheck.records.request import Request, Settings
from gencheck.records.setup import Setup
from gencheck.records.skips import Skip
from gencheck.runner import main_rounds
from gencheck.runner.kind_of_run import KindOfRun
from gencheck.runner.own_prompts import OwnPrompts
from gencheck.scorers.baseline import BaselineScorer
from gencheck.scorers.logprobs import has_rivals
from gencheck.scorers.measuring import calibrated
from gencheck.scorers.observations import Observations
from gencheck.stats.excess import excess

MOST_ROUNDS, MOST_SCRIPT_ROUNDS, MOST_LAUNCHES = 16, 3, 24
_FIRST_TOKENS, _LATER_TOKENS, _SCRIPT_TOKENS, _PAST_THE_END = 48, 12, 32, 16
_STRIDE = 8
# Far more evidence than a verdict needs. Asking on would only take long.
_HOPELESS_NATS, _ROUNDS_TO_NAME_A_CAUSE = 25, 3
# As shares of the baseline's. Some converters store a tied output layer twice, which adds up to a third.
_FEWEST_PARAMETERS, _MOST_PARAMETERS = 0.97, 1.4
_FILE_SUFFIXES = re.compile(r"([-_.:](gguf|i?q\d\w*|b?fp?\d+|awq|gptq|latest))+$")


def _is_hopeless(inputs: Observations) -> bool:
    return excess(inputs.noise_rows(inputs.greedy), inputs.calibration.fail_at).nats > _HOPELESS_NATS


def _bare_name(model: str) -> str:
    return _FILE_SUFFIXES.sub("", PurePath(model).name.lower())


class BaselineRun(KindOfRun):
    recorded: Recorded

    def __init__(self, file: str, model: str | None, precision: Precision | None, only: Sequence[str] = ()) -> None:
        self.file, self.baseline, self.precision = file, load_baseline(file), precision
        self.model_name = self.baseline.model
        self._scorer = BaselineScorer(self.baseline, f"the baseline {file}, from {self.baseline.source}")
        probes: dict[str, list[Probe]] = defaultdict(list)
        for probe in self.baseline.probes:
            probes[probe.check].append(Probe(probe.name, probe.request, probe.notes))
        self.recorded = Recorded(self.baseline.chat, self.baseline.is_chat_model, probes, self._scorer.notes_for)
        self._own = OwnPrompts([probe.request for probe in self.baseline.own_probes], raw=True)
        self._asked_for = {check.name for check in named([*only, *self.required_checks])}
        self._reached: dict[int, set[int]] = defaultdict(set)
        """For each path, the rows that need not be asked for again."""
        # A trusted engine's name for its model may be any alias.
        is_named = self.baseline.has_real_ids or re.fullmatch(r"[\w.-]+/[\w.-]+", self.baseline.model)
        if model and is_named and _bare_name(model) != _bare_name(self.baseline.model):
            raise self._other_model(f"--model is {model}")

    @property
    def own_checks(self) -> Sequence[Check]:
        added = self.baseline.regressions
        checks = [baseline.CHECK, *self._own.checks, *[regressions.check_of(added)] * bool(added)]
        if self.baseline.setup and any(path.repeat_noise for path in self.baseline.paths):
            checks.append(drift.check_of(self.baseline.setup, "its baseline", self.precision))
        return checks

    @property
    def required_checks(self) -> list[str]:
        """Those that show a regression."""
        return [regression.check for regression in self.baseline.regressions if regression.check]

    def fail_on_regressions(self, findings: Sequence[Finding]) -> None:
        """Also where the finding is otherwise a warning or a note."""
        for regression, found in product(self.baseline.regressions, findings):
            if regression.check and found.blame != "model" and regressions.is_the_same_bug(regression, found):
                found.severity = "error"

    def start(self, engine: EngineInfo) -> None:
        theirs, ours = engine.parameters, self.baseline.parameters
        if theirs and ours and not _FEWEST_PARAMETERS < theirs / ours < _MOST_PARAMETERS:
            raise self._other_model(f"the engine's model has {theirs:,} parameters, not {ours:,}")

    def inputs(self, prober: Prober) -> Observations:
        return Observations(tuple(prober.exchanges), prober.info, self._scorer, self._scorer.end_tokens)

    def require_support(self, check: Check, prober: Prober) -> None:
        if check.works_from_a_baseline and not self.baseline.chat:
            raise Skip("the baseline lacks the model's chat format; record it again with --model")
        is_wanted = check.depth == "quick" or check.name in self._asked_for
        if prober.info.slow_to_launch and not is_wanted:
            raise Skip("it would launch the script again; ask for it with --only")
        if check.works_from_a_baseline or (is_wanted and not check.needs_reference):
            return
        self._require_prompts(check)
        if check.needs_reference:
            self._require_logits(prober)

    def _require_prompts(self, check: Check) -> None:
        if check.needs_reference and not check.probes:
            raise Skip("it needs --model, not a baseline")
        if not (check.name in self.recorded.probes if check.probes else self.baseline.further_paths):
            raise Skip("the baseline lacks its prompts; record it again with --model and --depth standard")

    def _require_logits(self, prober: Prober) -> None:
        if not self.baseline.has_rivals:
            raise Skip("the baseline was recorded from an engine without logprobs")
        if not prober.info.can("prompt"):
            raise Skip("the baseline holds raw prompts for it, which the engine does not take")

    def _other_model(self, why: str) -> GencheckError:
        return GencheckError(f"{self.file} is a baseline of {self.model_name}, but {why}; record one for this model.")

    def ask(self, prober: Prober) -> None:
        self._follow_the_paths(prober)
        self._own.ask(prober)

    def _follow_the_paths(self, prober: Prober) -> None:
        info, launches = prober.info, 0
        for turn in range(MOST_SCRIPT_ROUNDS if info.slow_to_launch else MOST_ROUNDS):
            probes = self._round(prober)
            if info.largest_batch:
                probes = probes[: (MOST_LAUNCHES - launches) * info.largest_batch]
                launches += math.ceil(len(probes) / info.largest_batch)
            if not probes:
                return
            made = self._send(prober, probes)
            prober.require_an_answer()
            if turn == 0:
                self._require_the_same_tokenizer(made)
            if not any(exchange.answered for exchange in made) or self._has_seen_enough(prober, turn):
                return

    def _has_seen_enough(self, prober: Prober, turn: int) -> bool:
        if self._is_brief(prober):
            return True
        inputs = calibrated(self.inputs(prober), self.precision)
        if turn == 0:
            return bool(baseline.broken_after_forks(inputs))
        return turn + 1 >= _ROUNDS_TO_NAME_A_CAUSE and _is_hopeless(inputs)

    def _is_brief(self, prober: Prober) -> bool:
        """An engine repeats its own logprobs so closely that a few tokens of each path show any change."""
        setup, now = self.baseline.setup, Setup.of(prober.info, promised=self.precision)
        return bool(prober.compares_logprobs and prober.plan.depth == "quick" and setup and now.is_the_engine_of(setup))

    def _send(self, prober: Prober, probes: list[Probe]) -> list[Exchange]:
        made = []
        try:
            for probe, exchange in self._replies(prober, probes):
                if exchange.request.messages == probe.request.messages:
                    made.append(exchange)
                else:  # The server turned out to take chats only, and got a raw prompt as one.
                    prober.exchanges.remove(exchange)
        finally:
            self._mark_rows_reached(prober.exchanges)
        for probe in probes:  # A start that failed is not tried again.
            self._reached[probe.notes["path"]].add(probe.notes["row"])
        return made

    def _replies(self, prober: Prober, probes: list[Probe]) -> list[tuple[Probe, Exchange]]:
        first, rest = [], list(probes)
        if self.baseline.has_rivals and not prober.exchanges and not prober.info.slow_to_launch:
            rest.remove(probe := min(probes, key=lambda each: bool(each.notes.get("closed"))))
            exchange = main_rounds.send_asking_for_logprobs(prober, self._as_recorded(prober, probe), len(rest))
            first, prober.compares_logprobs = [(probe, exchange)], bool(self.baseline.setup) and has_rivals(exchange)
        sent = [self._as_recorded(prober, probe) for probe in rest]
        sent = list(map(main_rounds.with_logprobs, sent)) if any(map(has_rivals, prober.exchanges)) else sent
        return [*first, *zip(rest, prober.send(main_probes.NAME, sent), strict=True)]

    def _as_recorded(self, prober: Prober, probe: Probe) -> Probe:
        request = prober.afresh(probe.request) if self.baseline.setup else probe.request
        if self._is_brief(prober) and not probe.notes.get("closed"):
            request = request.but(max_tokens=min(request.settings.max_tokens or _LATER_TOKENS, _LATER_TOKENS))
        return replace(probe, request=request)

    def _mark_rows_reached(self, exchanges: list[Exchange]) -> None:
        """A row that two replies pass through counts for the first alone."""
        seen: dict[int, set[int]] = defaultdict(set)
        for exchange in exchanges:
            path, rows = exchange.notes["path"], self._scorer.rows_reached(exchange)
            if repeated := sorted(rows & seen[path]):
                exchange.notes["repeated_rows"] = repeated
            seen[path] |= rows
            self._reached[path] |= rows

    def _round(self, prober: Prober) -> list[Probe]:
        """Every path's first start comes before any second one, in case the round is cut short."""
        starts = [
            (rank, index, row)
            for index, path in enumerate(self.baseline.paths)
            for rank, row in enumerate(self._starts(prober, index, path))
        ]
        return [self._probe(prober, index, row) for _, index, row in sorted(starts)]

    def _starts(self, prober: Prober, index: int, path: RecordedPath) -> list[int]:
        info, covered = prober.info, self._reached[index]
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

    def _probe(self, prober: Prober, index: int, row: int) -> Probe:
        path = self.baseline.paths[index]
        left, most = len(path.top_ids) - row, _LATER_TOKENS if row else _FIRST_TOKENS
        limit = left + _PAST_THE_END if self.baseline.ends(path) and left <= most else min(left, most)
        request = Request(
            settings=Settings(temperature=0, max_tokens=_SCRIPT_TOKENS if prober.info.slow_to_launch else limit)
        )
        if row == 0 and path.messages and prober.info.can("messages"):
            request.messages = path.messages
        else:
            prefix = path.ids[:row]
            request.prompt = (path.prompt or "") + self._scorer.text(prefix)
            if (row or not prober.info.can("prompt")) and path.prompt_ids and prober.info.can("prompt_ids"):
                request.prompt_ids = path.prompt_ids + prefix
        is_closed = {"closed": True} if self.baseline.ends(path) else {}
        return Probe(path.name, request, {"path": index, "row": row} | is_closed)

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
