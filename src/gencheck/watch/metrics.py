"""The counts of a watch, and their Prometheus form."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gencheck.records.coverage import JUDGED, without_status
from gencheck.records.errors import GencheckError
from gencheck.watch.signals import SIGNALS
from gencheck.watch.traffic import Slice

USUAL_PORT = 9464


@dataclass
class Counts:
    replies: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    """The ledger. A reply that waits for its replay is not in it yet."""
    flagged: Counter[str] = field(default_factory=Counter)
    """By finding id."""
    replayed_tokens: int = 0
    alarms: Counter[str] = field(default_factory=Counter)
    """By signal."""
    evidence: dict[str, float] = field(default_factory=dict)
    raised: list[tuple[str, Slice]] = field(default_factory=list)
    is_judging: bool = True

    def __add__(self, later: "Counts") -> "Counts":
        names = ("replies", "outcomes", "flagged", "replayed_tokens", "alarms")
        return replace(later, **{name: getattr(self, name) + getattr(later, name) for name in names})


class _Metrics(Collector):
    def __init__(self, counts: Callable[[], Counts]) -> None:
        self._counts = counts

    def collect(self) -> Iterator[Metric]:
        counts, outcomes = self._counts(), Counter({JUDGED: 0, "not-sampled": 0, "behind": 0, "unreadable": 0})
        for outcome, count in counts.outcomes.items():
            outcomes[without_status(outcome)] += count
        yield CounterMetricFamily("gencheck_replies", "Replies that were seen.", counts.replies)
        yield CounterMetricFamily(
            "gencheck_replayed_tokens", "Tokens that the reference scored.", counts.replayed_tokens
        )
        yield GaugeMetricFamily("gencheck_judging", "0 while judging has failed.", counts.is_judging)
        zeros, on = dict.fromkeys(SIGNALS, 0), Counter(signal for signal, _ in counts.raised)
        for kind, name, meaning, label, values in (
            (CounterMetricFamily, "outcomes", "Replies that were judged, or why they were not.", "outcome", outcomes),
            (CounterMetricFamily, "flagged_replies", "Replies with broken text or calls.", "finding", counts.flagged),
            (CounterMetricFamily, "alarms", "Alarms that were raised.", "signal", zeros | counts.alarms),
            (GaugeMetricFamily, "alarm_active", "Alarms that are on now.", "signal", zeros | on),
            (
                GaugeMetricFamily,
                "evidence_ratio",
                "How near an alarm is, from 0 to 1.",
                "signal",
                zeros | counts.evidence,
            ),
        ):
            family = kind(f"gencheck_{name}", meaning, labels=[label])
            for key, value in values.items():
                family.add_metric([key], value)
            yield family


@contextmanager
def serving_metrics(counts: Callable[[], Counts], host: str, port: int | None) -> Iterator[int]:
    """Yields the port. With none given, it is the usual one, or a free one if another program has that."""
    registry = CollectorRegistry()
    registry.register(_Metrics(counts))
    ProcessCollector(registry=registry)
    for wanted in (USUAL_PORT, 0) if port is None else (port,):
        try:
            server, _ = start_http_server(wanted, host, registry)
        except OSError as error:
            problem = error.strerror
        else:
            try:
                yield server.server_port
            finally:
                server.shutdown()
                server.server_close()
            return
    raise GencheckError(f"Cannot serve metrics on {host}:{port or 0} ({problem}); choose another --metrics-port.")
