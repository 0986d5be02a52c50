"""python -m benchmarks.causes: damaged blocks, config fields and healthy set-ups on llama-server, drawn from a seed."""

import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, starmap
from random import Random
from typing import Any

import click

import gencheck
from benchmarks.kept import kept_run, results_folder
from benchmarks.page import findings_in_words, folded, table, write_section
from gencheck.records.run import Run
from rig.ggufs import gguf_file
from rig.loopback import gateway
from rig.paths import GRANITE, SMOLLM
from rig.servers import llama_server

_LAYERS = {SMOLLM: 30, GRANITE: 24}
_NAMES = {SMOLLM: "SmolLM2", GRANITE: "Granite"}
_BEHIND_A_GATEWAY, _SAME_VALUE = 5, 0.1


@dataclass(frozen=True)
class Case:
    group: str
    model: str
    quantisation: str
    seed: int
    damage: str = ""
    flags: tuple[str, ...] = ()
    is_behind_a_gateway: bool = False
    expected: dict[str, Any] = field(default_factory=dict)
    """The first finding's `id`, and some of its params."""

    @property
    def name(self) -> str:
        parts = (_NAMES[self.model], self.quantisation, self.damage, *self.flags, "gateway" * self.is_behind_a_gateway)
        return " ".join(filter(None, (*parts, f"seed {self.seed}")))


def _blocks(random: Random) -> Iterator[Case]:
    hidden = set(random.sample(range(20), _BEHIND_A_GATEWAY))
    for number in range(20):
        model = GRANITE if number % 5 in (1, 3) else SMOLLM
        layer, part = random.randrange(_LAYERS[model]), random.choice(["attention", "mlp"])
        damage = (f"{part}.{layer}.0", f"{part}.{layer}.{random.randint(120, 200)}", f"unpermuted.{layer}")[number % 3]
        expected = {"id": "layer", "layer": layer, "part": "attention" if "unpermuted" in damage else part}
        quantisation, seed = ("Q8_0", "Q4_K_M")[number % 2], random.randrange(1000)
        yield Case("blocks", model, quantisation, seed, damage, (), number in hidden, expected)


def _fields(random: Random) -> Iterator[Case]:
    epsilon, scale = float(f"{10 ** random.uniform(-2.7, -2):.1g}"), round(random.uniform(1.3, 2) / 64, 4)
    for model, key, name, value in (
        (GRANITE, "granitemoe.expert_used_count", "num_experts_per_tok", random.randint(4, 7)),
        (GRANITE, "granitemoe.attention.scale", "attention_multiplier", scale),
        (GRANITE, "granitemoe.logit_scale", "logits_scaling", float(random.choice([2, 3, 4, 8, 10]))),
        (SMOLLM, "llama.attention.layer_norm_rms_epsilon", "rms_norm_eps", epsilon),
    ):
        flags = "--override-kv", f"{key}={type(value).__name__}:{value}"
        expected = {"id": "config-field", "field": name, "value": value}
        yield Case("fields", model, "Q8_0", random.randrange(1000), flags=flags, expected=expected)
    yield Case(
        "fields", SMOLLM, "Q8_0", random.randrange(1000), f"nan.{random.randrange(30)}", expected={"id": "weights"}
    )


def _healthy(random: Random) -> Iterator[Case]:
    def cache(keys: str, values: str = "f16") -> tuple[str, ...]:
        return "-ctk", keys, "-ctv", values, "-fa", "on"

    for model, quantisation, flags, runs in (
        (SMOLLM, "f16", (), 2),
        (SMOLLM, "Q8_0", (), 4),
        (SMOLLM, "Q6_K", (), 2),
        (SMOLLM, "Q5_K_M", (), 2),
        (SMOLLM, "Q4_K_M", (), 4),
        (SMOLLM, "Q4_0", (), 3),
        (SMOLLM, "Q8_0", cache("q8_0", "q8_0"), 2),
        (SMOLLM, "Q8_0", cache("q4_0"), 1),
        (SMOLLM, "Q8_0", cache("q4_0", "q4_0"), 1),
        (SMOLLM, "Q4_K_M", cache("q4_0", "q4_0"), 1),
        (GRANITE, "Q8_0", (), 3),
        (GRANITE, "Q4_K_M", (), 3),
        # llama-server aborts as it loads Granite with the values quantised too.
        (GRANITE, "Q8_0", cache("q8_0"), 1),
        (GRANITE, "Q8_0", cache("q4_0"), 1),
    ):
        for number in range(runs):
            yield Case(
                "healthy", model, quantisation, random.randrange(1000), "", flags, is_behind_a_gateway=number == 2
            )


def draw(seed: int) -> list[Case]:
    return [case for group in (_blocks, _fields, _healthy) for case in group(Random(f"{seed}:{group.__name__}"))]


def _run(case: Case) -> Run:
    file = gguf_file(case.quantisation, case.damage, case.model)
    with ExitStack() as stack:
        if case.damage:
            stack.callback(file.unlink)
        url = stack.enter_context(llama_server(file, "-c", "2048", "-np", "1", *case.flags))
        url = stack.enter_context(gateway(url)) if case.is_behind_a_gateway else url
        return gencheck.run(url, case.model, depth="quick", seed=case.seed)


def outcome(case: Case, run: Run) -> str:
    found = [finding for finding in run.findings if finding.severity != "info"]
    causes = [finding for finding in found if finding.is_cause or finding.id == "weights"]
    if not case.expected:
        is_true = all(finding.id == "kv-cache" and case.flags for finding in causes)
        return run.verdict if is_true and run.verdict != "fail" else "ACCUSED"
    if not causes:
        return f"not named ({run.verdict})"
    seen = {"id": found[0].id, **found[0].params}
    is_right = all(
        abs(seen.get(name, 0) / value - 1) <= _SAME_VALUE if isinstance(value, float) else seen.get(name) == value
        for name, value in case.expected.items()
    )
    return "named" if is_right and len(causes) == 1 else "WRONG"


def _tokens(run: Run) -> int:
    return sum(exchange.reply.completion_tokens or 0 for exchange in run.exchanges)


def _row(case: Case, run: Run) -> tuple[object, ...]:
    said = findings_in_words(run.findings, "layer", "part", "kind", "value")
    noise = f"{run.noise.measured:.3f} of {run.noise.limit:.3f}" if run.noise else ""
    return case.name, outcome(case, run), said, noise, _tokens(run)


def _section(seed: int, results: list[tuple[Case, Run]]) -> str:
    totals = []
    for group, members in groupby(results, lambda result: result[0].group):
        cases, runs = zip(*members, strict=True)
        outcomes = ", ".join(f"{count} {name}" for name, count in Counter(map(outcome, cases, runs)).most_common())
        totals.append((group, len(runs), outcomes, f"{statistics.median(map(_tokens, runs)):,.0f}"))
    every = table(("Set-up", "Outcome", "Findings", "Noise", "Engine tokens"), starmap(_row, results))
    summary = table(("Group", "Runs", "Outcomes", "Median engine tokens"), totals)
    return f"Seed {seed}.\n\n{summary}\n\n{folded('Every set-up', every)}"


@click.command()
@click.argument("words", nargs=-1)
@click.option("--seed", default=1230, show_default=True, help="Draws the layers, the values and the prompts.")
def main(words: tuple[str, ...], seed: int) -> None:
    """Writes the table, or with WORDS runs the cases whose group and name hold them all. Results are kept."""
    folder = results_folder("causes", seed)
    results = []
    for case in draw(seed):
        if all(word in f"{case.group} {case.name}" for word in words):
            results.append((case, run := kept_run(folder / f"{case.name}.json", partial(_run, case))))
            click.echo(" | ".join(map(str, (*_row(case, run), run.seconds["total"]))))
    if not words:
        write_section("causes", _section(seed, results))


if __name__ == "__main__":
    main()
