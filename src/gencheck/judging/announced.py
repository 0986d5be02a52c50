"""The findings that were announced along the way, which are all that an interrupted command has."""

from gencheck.checks.base import Judgement
from gencheck.judging.findings import fault_key
from gencheck.judging.tally import Tally
from gencheck.records.events import Listener
from gencheck.records.finding import Finding

_NAME = "seen before the end"


class Announced(Listener):
    """It passes everything on."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self.latest_stage = listener, "Starting"
        self._latest: dict[object, Finding] = {}

    def stage(self, text: str) -> None:
        self.latest_stage = text
        self._listener.stage(text)

    def progress(self, share: float, seconds: float) -> None:
        self._listener.progress(share, seconds)

    def note(self, text: str) -> None:
        self._listener.note(text)

    def command(self, text: str) -> None:
        self._listener.command(text)

    def confirm(self, question: str, *, unasked: bool) -> bool:
        return self._listener.confirm(question, unasked=unasked)

    def found(self, finding: Finding) -> None:
        self._latest[fault_key(finding)] = finding
        self._listener.found(finding)

    @property
    def tally(self) -> Tally:
        judgement = Judgement("the checks were not finished", list(self._latest.values()), outcome="skipped")
        return Tally(judgements={_NAME: judgement} if self._latest else {})
