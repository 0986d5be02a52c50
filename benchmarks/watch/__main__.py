"""python -m benchmarks.watch [PART]..."""

from benchmarks.parts import command_for
from benchmarks.watch import false_alarms, relay_cost, traffic

PARTS = (
    traffic.restart,
    traffic.replicas,
    false_alarms.false_alarms,
    false_alarms.replay_rate,
    relay_cost.overhead,
    relay_cost.memory,
)

command_for("watch", PARTS, 1229)()
