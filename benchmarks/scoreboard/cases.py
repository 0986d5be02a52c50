"""The runs of the scoreboard. One seed draws the prompts of each, and the value of every fault."""

from dataclasses import dataclass
from random import Random
from typing import Any

from benchmarks.scoreboard.faults import Fault
from benchmarks.scoreboard.faulty import FAULTY_SETUPS
from benchmarks.scoreboard.healthy import ON_LLAMA_CPP, ON_OTHER_ENGINES
from gencheck.records.run import Depth
from rig import mined_ports, shipped_ports
from rig.paths import GRANITE, SMOLLM3
from rig.random_ggufs import DENSE_8B, path_of
from rig.setups import Setup

_HINTS = ("only", "precision")
_CONTROLS = shipped_ports.CONTROLS | mined_ports.CONTROLS


@dataclass(frozen=True)
class Case:
    name: str
    setup: Setup
    prompt_seed: int
    depth: Depth = "standard"
    number: int = 0
    """Among the runs of this set-up and depth."""
    faults: tuple[Fault, ...] = ()
    known: tuple[Fault, ...] = ()
    """Beyond what is known of its engine."""

    @property
    def key(self) -> str:
        return f"{self.name}, {self.depth} {self.number}"

    @property
    def model(self) -> str | None:
        return self.setup.model if self.setup.has_a_reference else None

    @property
    def is_large(self) -> bool:
        """Its model has a billion parameters or more."""
        return self.setup.model in (GRANITE, SMOLLM3, str(path_of(DENSE_8B)))

    @property
    def is_a_miniature(self) -> bool:
        return self.name in shipped_ports.FAULTS | mined_ports.FAULTS | _CONTROLS

    def options(self, *, hinted: bool) -> dict[str, Any]:
        """Without a hint, only what it takes to start the engine and to load the reference."""
        return {name: value for name, value in self.setup.options().items() if hinted or name not in _HINTS}

    @property
    def has_a_hint(self) -> bool:
        return any(name in _HINTS for name in self.setup.options())


def draw_cases(seed: int) -> list[Case]:
    """Every set-up comes before any comes again. A case depends on its own name and the seed alone."""

    def prompt_seed(*names: object) -> int:
        return Random(repr((seed, *names))).randrange(1000, 1_000_000)

    faulty = {name: draw(Random(f"{seed}:{name}")) for name, draw in FAULTY_SETUPS.items()}
    cases = [
        Case(name, each.setup, prompt_seed(name), each.depth, faults=each.faults, known=each.known)
        for name, each in faulty.items()
    ]
    cases += [Case(name, port.setup(own := prompt_seed(name)), own, "quick") for name, port in _CONTROLS.items()]
    for name, (setup, standard, quick, known) in (ON_OTHER_ENGINES | ON_LLAMA_CPP).items():
        depths: dict[Depth, int] = {"standard": standard, "quick": quick}
        cases += [
            Case(name, setup, prompt_seed(name, depth, number), depth, number, known=known)
            for depth, runs in depths.items()
            for number in range(runs)
        ]
    return sorted(cases, key=lambda case: case.number)
