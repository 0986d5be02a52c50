"""What the user has said about a watch."""

from dataclasses import dataclass, field

from gencheck.options import Options
from gencheck.records.request import Settings
from gencheck.reports.formats import Outputs


@dataclass(frozen=True)
class Watch:
    source: str
    """A file, `-`, or the upstream's URL."""
    options: Options
    is_relay: bool = False
    given: Settings = field(default_factory=Settings)
    """For requests that lack them."""
    replica_field: str | None = None
    outputs: Outputs = field(default_factory=Outputs)
    alarm_folder: str = "gencheck-alarms"
    on_alarm: str | None = None
    host: str = "127.0.0.1"
    port: int = 0
    metrics_port: int | None = None
