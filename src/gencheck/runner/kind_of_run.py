"""What a live run needs of its reference, be that a model or a baseline."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from gencheck.causes.diagnosis import Diagnosis
from gencheck.checks.base import Check, Judgement
from gencheck.checks.prober import Prober, Recorded
from gencheck.model.card import ModelCard
from gencheck.records.engine_info import EngineInfo
from gencheck.records.finding import Finding
from gencheck.scorers.observations import Observations


class KindOfRun(ABC):
    model_name: str | None
    card: ModelCard | None = None
    recorded: Recorded | None = None
    can_ask_for_more = False

    @property
    @abstractmethod
    def own_checks(self) -> Sequence[Check]: ...

    @property
    def required_checks(self) -> list[str]:
        return []

    @property
    def weights_judgements(self) -> Mapping[str, Judgement]:
        return {}

    @abstractmethod
    def start(self, engine: EngineInfo) -> None: ...

    @abstractmethod
    def ask(self, prober: Prober) -> None:
        """Sends the main requests."""

    def ask_more(self, prober: Prober, diagnosis: Diagnosis) -> None:  # noqa: B027
        """If the diagnosis leaves a doubt."""

    @abstractmethod
    def inputs(self, prober: Prober) -> Observations: ...

    @abstractmethod
    def require_support(self, check: Check, prober: Prober) -> None: ...

    def after_asking(self, check: Check, prober: Prober) -> None:  # noqa: B027
        """Sends what else it takes to judge the check's replies."""

    def fail_on_regressions(self, findings: Sequence[Finding]) -> None:  # noqa: B027
        """Turns warnings that were once fixed into errors."""
