"""The page's plots, as plain geometry that the template draws."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from gencheck.records.finding import Finding
from gencheck.records.precision import describe_precision
from gencheck.records.run import Noise, Run, SettingReading
from gencheck.reports import text as words

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 360, 180, 48, 32, 20, 36
_BINS = 16
_LETTER_WIDTH = 8

Point = tuple[float, float]


@dataclass
class Plot:
    title: str
    caption: str
    x_label: str
    lines: dict[str, list[Point]] = field(default_factory=dict)
    x_ticks: list[tuple[float, str]] = field(default_factory=list)
    y_ticks: list[tuple[float, str]] = field(default_factory=list)
    marks: list[tuple[float, str]] = field(default_factory=list)

    @property
    def mark_labels(self) -> list[tuple[float, str]]:
        """Each label is centred on its mark, unless it has to make room for a neighbour or the plot's edge."""
        labels, room = [], float(WIDTH)
        marks = sorted(self.marks)
        for count, (x, label) in reversed(list(enumerate(marks))):
            half = _LETTER_WIDTH * len(label) / 2
            needed_on_the_left = _LETTER_WIDTH * sum(len(other) for _, other in marks[:count])
            centre = min(max(x, needed_on_the_left + half), room - half)
            labels.append((centre, label))
            room = centre - half
        return labels[::-1]


@dataclass(frozen=True)
class Bar:
    label: str
    value: str
    share: float
    is_main: bool = False


def _plot(plot: Plot, lines: dict[str, list[Point]], marks: Mapping[str, float], *, logarithmic: bool = False) -> Plot:
    warp = math.log if logarithmic else float
    xs = [x for line in lines.values() for x, _ in line] + list(marks.values())
    ys = [0.0, *(y for line in lines.values() for _, y in line)]

    def across(x: float) -> float:
        return round(
            LEFT + (WIDTH - LEFT - RIGHT) * (warp(x) - warp(min(xs))) / (warp(max(xs)) - warp(min(xs)) or 1), 1
        )

    def down(y: float) -> float:
        return round(HEIGHT - BOTTOM - (HEIGHT - TOP - BOTTOM) * (y - min(ys)) / (max(ys) - min(ys) or 1), 1)

    plot.lines = {name: [(across(x), down(y)) for x, y in line] for name, line in lines.items()}
    plot.x_ticks = [(across(x), words.number(x)) for x in (min(xs), max(xs))]
    plot.y_ticks = [(down(y), words.number(round(y, 3))) for y in {0.0, max(ys)}]
    plot.marks = [(across(x), name) for name, x in marks.items()]
    return plot


def by_position(run: Run) -> Plot | None:
    tokens = [
        ((exchange.reply.prompt_tokens or 0) + row, token)
        for exchange in run.exchanges
        if exchange.greedy
        for row, token in enumerate(exchange.tokens or [])
        if token.margin is not None
    ]
    if len(tokens) < 40:
        return None
    tokens.sort(key=lambda pair: pair[0])
    size = math.ceil(len(tokens) / _BINS)
    lines: dict[str, list[Point]] = defaultdict(list)
    for group in (tokens[start : start + size] for start in range(0, len(tokens), size)):
        position = max(1, group[len(group) // 2][0])
        lines["as the model declares"].append((position, sum(token.margin or 0 for _, token in group) / len(group)))
        if explained := [token.margin_under_cause for _, token in group if token.margin_under_cause is not None]:
            lines["under the named cause"].append((position, sum(explained) / len(explained)))
    breaks = [f.params.get("position") or (f.id == "context-shift" and f.params.get("value")) for f in run.findings]
    marks = {f"breaks at {place:,}": place for place in breaks if isinstance(place, int) and place > 0}
    caption = (
        "How far the engine's tokens lie behind the reference's first choice, in logits, on average. Lower is better."
    )
    return _plot(
        Plot("Disagreement by position", caption, "position in the context"),
        lines,
        marks,
        logarithmic=tokens[-1][0] > 600,
    )


def parameter_fit(finding: Finding) -> Plot | None:
    best = max((gain for _, gain in finding.evidence.fit), default=0)
    curve = [(value, max(gain, -best / 2)) for value, gain in finding.evidence.fit]
    if len(curve) < 3:
        return None
    marks = {
        name: finding.params[key]
        for name, key in (("fitted", "value"), ("declared", "declared"))
        if finding.params.get(key)
    }
    caption = (
        "How much better each value explains the engine's tokens than the declared one, in nats. The peak is the fit."
    )
    plot = Plot("The fit of the cause's parameter", caption, finding.id.replace("-", " "))
    return _plot(plot, {"gain": curve}, marks, logarithmic=min(value for value, _ in curve) > 0)


def by_layer(finding: Finding) -> Plot | None:
    lines = {part: list(enumerate(shares)) for part, shares in finding.evidence.by_layer.items() if shares}
    if not lines:
        return None
    named = [finding.params.get(key) for key in ("layer", "other_layer")]
    marks = {f"layer {layer}": layer for layer in named if isinstance(layer, int)}
    caption = "The share of the disagreement that a change to each block would explain, before it was tried."
    return _plot(Plot("Evidence by layer", caption, "layer"), lines, marks)  # type: ignore[arg-type]


def noise_bars(noise: Noise) -> list[Bar]:
    values = {describe_precision(name): noise.expected[name] for name in ("bf16", "8", "4") if name in noise.expected}
    values |= {"the limit here": noise.limit, "this engine": noise.measured}
    if noise.under_causes is not None:
        values["under the cause"] = noise.under_causes
    widest = max(*values.values(), 1e-9)
    return [Bar(label, f"{value:.3f}", value / widest, label == "this engine") for label, value in values.items()]


def reading_marks(reading: SettingReading) -> dict[str, float]:
    """Places from 0 to 100 on the setting's own scale."""
    full = {"temperature": max(1.5, reading.high), "top_k": 128, "min_p": 0.5, "repetition_penalty": 2}.get(
        reading.name, 1
    )
    values = {"asked": reading.asked, "applied": reading.applied, "low": reading.low, "high": reading.high}
    return {
        name: 100.0 if reading.name == "top_k" and value <= 0 else round(100 * min(1, value / full), 1)
        for name, value in values.items()
        if value is not None
    }
