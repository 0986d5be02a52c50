"""The runs, in groups. One seed draws the prompts of each, and the value of every fault."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle, product
from random import Random

from benchmarks.scoreboard.faults import Fault
from rig.known_setups import ADD_BOS
from rig.loopback import gateway, without_logprobs
from rig.paths import GPT2, GRANITE, SMOLLM
from rig.setups import Setup, behind, llama, one_bad_replica

_NAMES = {SMOLLM: "SmolLM2", GRANITE: "Granite", GPT2: "GPT-2"}
_LAYERS = {SMOLLM: 30, GRANITE: 24, GPT2: 12}
_BASES = {SMOLLM: 1e5, GRANITE: 1.5e6}
_MULTIPLIERS = {
    "attention_multiplier": ("attention.scale", 1 / 64),
    "residual_multiplier": ("residual_scale", 0.22),
    "embedding_multiplier": ("embedding_scale", 12.0),
    "logits_scaling": ("logit_scale", 6.0),
}
_FRONTS = {"gateway": gateway, "no logprobs": without_logprobs}
_SERVER = ("-c", "2048", "-np", "1")
LADDER_SETUP = "SmolLM2 Q4_K_M"
RUNGS = {"RoPE base": (0.05, 0.1, 0.2, 0.4, 0.8), "block": (0.025, 0.05, 0.1, 0.2, 0.4)}


@dataclass(frozen=True)
class Case:
    name: str
    setup: Setup
    fault: Fault | None = None
    """What the first finding has to be."""
    value: float | None = None
    """The engine's own, which the finding has to come near."""
    group: str = ""
    seed: int = 0
    rung: tuple[str, float] | None = None

    @property
    def key(self) -> str:
        return f"{self.group}: {self.name}, seed {self.seed}"

    def behind(self, front: str) -> "Case":
        setup = behind(_FRONTS[front], self.setup)
        return replace(
            self, name=f"{self.name}, {front}", setup=replace(setup, options=dict) if front == "gateway" else setup
        )


def _case(
    model: str, weights: str, *flags: str, fault: Fault | None = None, value: float | None = None, damage: str = ""
) -> Case:
    """Damage stands for a fault of the engine, so gencheck reads the sound file."""
    setup = llama(weights, *_SERVER, *flags, model=model, damage=damage, sound_weights=bool(damage))
    words = (_NAMES[model], weights, damage, *(flag for flag in flags if flag != "--override-kv"))
    return Case(" ".join(filter(None, words)), setup, fault, value)


def _base(model: str, weights: str, ratio: float) -> Case:
    base = round(_BASES[model] * ratio)
    return _case(model, weights, "--rope-freq-base", str(base), fault=Fault("rope-base"), value=base)


def _block(random: Random, model: str, weights: str, gain: float | None) -> Case:
    """With no gain, its Q and K are paired wrongly."""
    layer, part = random.randrange(_LAYERS[model]), "attention" if gain is None else random.choice(["attention", "mlp"])
    damage = f"unpermuted.{layer}" if gain is None else f"{part}.{layer}.{1000 * gain:.0f}"
    return _case(model, weights, fault=Fault("layer", {"layer": layer, "part": part}), value=gain, damage=damage)


def _field(model: str, weights: str, field: str, key: str, value: float) -> Case:
    flags = "--override-kv", f"{key}={type(value).__name__}:{value}"
    return _case(model, weights, *flags, fault=Fault("config-field", {"field": field}), value=value)


def _multiplier(weights: str, field: str, ratio: float) -> Case:
    key, declared = _MULTIPLIERS[field]
    return _field(GRANITE, weights, field, f"granitemoe.{key}", float(f"{declared * ratio:.4g}"))


def _penalty(weights: str, value: float) -> Case:
    return _case(SMOLLM, weights, "--repeat-penalty", f"{value:.2f}", fault=Fault("repetition-penalty"), value=value)


def _off(random: Random, least: float, most: float) -> float:
    return round(1 + random.choice((-1, 1)) * random.uniform(least, most), 2)


def _small(random: Random) -> Iterator[Case]:
    for model in [SMOLLM] * 9 + [GRANITE] * 2:
        yield _base(model, "Q4_K_M", _off(random, 0.3, 0.4))
        yield _block(random, model, "Q4_K_M", _off(random, 0.1, 0.2))
    for field in [*_MULTIPLIERS] * 2:  # SmolLM2 has none.
        yield _multiplier("Q4_K_M", field, _off(random, 0.05, 0.1))


def _large(random: Random) -> Iterator[Case]:
    """Each kind directly, behind a gateway, and without logprobs."""
    for front in ("", *_FRONTS):
        first, second = sorted(random.sample(range(1, _LAYERS[SMOLLM]), 2))
        epsilon, scale = float(f"{10 ** random.uniform(-2.7, -2):.1g}"), f"{random.uniform(1.2, 4):.2f}"
        weights = cycle(random.sample(["Q8_0", "Q4_K_M"], 2))
        cases = [
            _base(SMOLLM, next(weights), 10 ** random.uniform(-1.3, -0.6)),
            _case(SMOLLM, next(weights), "--rope-scale", scale, fault=Fault("rope-scale"), value=float(scale)),
            _case(SMOLLM, next(weights), damage="unpermuted", fault=Fault("rope-pairing")),
            _case(SMOLLM, "Q8_0", damage=f"swapped.{first}.{second}", fault=Fault("layer", {"kind": "swapped"})),
            _block(random, SMOLLM, next(weights), 0),
            _block(random, SMOLLM, "Q8_0", round(random.uniform(1.5, 2), 2)),
            _block(random, SMOLLM, "Q8_0", None),
            _block(random, GPT2, "Q8_0", 0),
            _field(SMOLLM, "Q8_0", "rms_norm_eps", "llama.attention.layer_norm_rms_epsilon", epsilon),
            _case(SMOLLM, next(weights), "--no-jinja", fault=Fault("chat-template")),
            _case(SMOLLM, next(weights), *ADD_BOS, fault=Fault("bos")),
            _penalty(next(weights), round(random.uniform(1.1, 1.3), 2)),
        ]
        yield from (case.behind(front) if front else case for case in cases)
    yield _block(random, GRANITE, "Q4_K_M", 0)
    yield _field(GRANITE, "Q8_0", "num_experts_per_tok", "granitemoe.expert_used_count", random.randint(4, 7))


def _replicas(random: Random) -> Iterator[Case]:
    for weights in ("Q8_0", "Q4_K_M", "Q4_K_M"):
        flags = "--rope-scale", f"{random.uniform(1.5, 3):.2f}"
        setup = one_bad_replica(llama(weights, *_SERVER), llama(weights, *_SERVER, *flags), among=10)
        yield Case(f"SmolLM2 {weights}, one in ten with {' '.join(flags)}", setup, Fault("intermittent"))


def _unknown(random: Random) -> Iterator[Case]:
    """Faults that no family holds."""
    for _ in range(2):
        damage = f"heads.{random.randrange(2, _LAYERS[SMOLLM])}"
        yield _case(SMOLLM, "Q8_0", damage=damage, fault=Fault("unexplained"))


def _ladder(random: Random) -> Iterator[Case]:
    for size, _ in product(RUNGS["RoPE base"], range(2)):
        yield replace(_base(SMOLLM, "Q4_K_M", 1 / (1 + size)), rung=("RoPE base", size))
    for block, size in product((random.random(), random.random()), RUNGS["block"]):
        yield replace(_block(Random(block), SMOLLM, "Q4_K_M", 1 + size), rung=("block", size))


def _healthy(_: Random) -> Iterator[Case]:
    def cached(weights: str, keys: str, values: str, model: str = SMOLLM) -> Case:
        return _case(model, weights, "-ctk", keys, "-ctv", values, "-fa", "on")

    setups = [
        (_case(SMOLLM, "Q4_K_M"), 21),
        *((_case(SMOLLM, weights), 4) for weights in ("f16", "Q8_0", "Q6_K", "Q5_K_M", "Q4_0")),
        *((_case(SMOLLM, weights).behind(front), 2) for weights, front in product(("Q8_0", "Q4_K_M", "Q4_0"), _FRONTS)),
        *((cached(weights, cache, cache), 2) for weights, cache in product(("Q8_0", "Q4_K_M"), ("q8_0", "q4_0"))),
        (cached("Q8_0", "q4_0", "f16"), 2),
        *((_case(GPT2, weights), 5) for weights in ("f16", "Q8_0", "Q4_K_M", "Q4_0")),
        *((_case(GPT2, weights).behind(front), 2) for weights, front in product(("Q8_0", "Q4_K_M", "Q4_0"), _FRONTS)),
        (_case(GRANITE, "Q8_0"), 1),
        (_case(GRANITE, "Q4_K_M"), 2),
        (_case(GRANITE, "Q4_K_M").behind("gateway"), 1),
        (cached("Q8_0", "q8_0", "f16", GRANITE), 1),  # llama-server aborts on it with the values quantised too.
    ]
    return (case for case, runs in setups for _ in range(runs))


GROUPS = {
    "small faults": _small,
    "a bad replica": _replicas,
    "unknown faults": _unknown,
    "large faults": _large,
    "healthy": _healthy,
    "ladder": _ladder,
}


def draw(seed: int) -> Iterator[Case]:
    for group, cases in GROUPS.items():
        random = Random(f"{seed}:{group}")
        yield from (replace(case, group=group, seed=random.randrange(100_000)) for case in cases(random))
