"""Whole processes: their time and peak memory."""

import json
from collections.abc import Iterator
from pathlib import Path
from random import Random

from benchmarks.speed.measuring import GENCHECK, Figure, job, process_cost
from gencheck.checks import prompts
from gencheck.records.image import data_url
from rig.paths import HOME, SAVED_RUNS, SMOLLM
from rig.servers import llama_server


def start_up(folder: Path) -> Iterator[Figure]:
    (folder / "reply.txt").write_text("Hello.")
    for what, arguments in (("--help", ["--help"]), ("audit", ["audit", folder / "reply.txt"])):
        yield Figure(
            f"`gencheck {what}`, start to end",
            f"{min(process_cost(*GENCHECK, *arguments) for _ in range(3)).seconds:.2f} s",
        )


def logged(number: int, random: Random, image_bytes: int = 0) -> dict[str, object]:
    text = "#" * 500 if number % 100 == 0 else " ".join(prompts.filler(random) for _ in range(8))
    image = {"type": "image_url", "image_url": {"url": data_url(random.randbytes(image_bytes))}}
    chat = [{"role": "user", "content": [image, {"type": "text", "text": "Tell a story."}]}]
    asked = {"messages": chat} if image_bytes else {"prompt": "Tell a story."}
    return {"id": number, **asked, "text": text, "finish_reason": "length"}


def large_log(folder: Path) -> Iterator[Figure]:
    random, path = Random(0), folder / "log.jsonl"
    for count, image_bytes in ((10_000, 0), (100_000, 0), (300, 200_000), (3000, 200_000)):
        with path.open("w") as log:
            log.writelines(json.dumps(logged(number, random, image_bytes)) + "\n" for number in range(count))
        cost = process_cost(*GENCHECK, "audit", path, "--html", folder / "page.html")
        measured = f"{path.stat().st_size / 1e6 / cost.seconds:.1f} MB/s, {cost.gigabytes * 1000:.0f} MB"
        yield Figure(f"`audit` with no model, {count:,} replies" + " to images of 200 KB" * bool(image_bytes), measured)


def live_run(folder: Path) -> Iterator[Figure]:
    job("gguf_file")
    out, baseline = folder / "run.json", folder / "baseline.json"
    recording = process_cost(*GENCHECK, "record", "--model", SMOLLM, "--out", baseline)
    yield Figure("`record`", f"{recording.seconds:.0f} s, {baseline.stat().st_size / 1000:.0f} KB")
    with llama_server(HOME / "gguf" / "SmolLM2-135M-Instruct-Q8_0.gguf") as url:
        for what, arguments in (
            ("`run --depth quick`", ["--model", SMOLLM, "--depth", "quick"]),
            ("`run --baseline`", ["--baseline", baseline]),
        ):
            cost = process_cost(*GENCHECK, "run", url, *arguments, "--out", out)
            run = json.loads(out.read_text())
            waited = run["seconds"]["engine"]
            measured = f"{cost.seconds - waited:.1f} s, {cost.gigabytes:.2f} GB ({run['verdict']})"
            yield Figure(f"{what} on llama-server, beyond waiting", measured)


def four_bit_run(folder: Path) -> Iterator[Figure]:
    cost = process_cost(*GENCHECK, "audit", SAVED_RUNS / "q4.0.quick.json.gz", "--model", SMOLLM)
    yield Figure("Judging a saved quick run of Q4_0", f"{cost.seconds:.1f} s, {cost.gigabytes:.2f} GB")


def audit_against_generation(folder: Path) -> Iterator[Figure]:
    generating = job("generate", folder / "replies.jsonl").seconds
    auditing = process_cost(
        *GENCHECK, "audit", folder / "replies.jsonl", "--model", SMOLLM, "--out", folder / "run.json"
    ).seconds
    verdict = json.loads((folder / "run.json").read_text())["verdict"]
    measured = f"{auditing:.0f} s against {generating:.0f} s: {auditing / generating:.2f} ({verdict})"
    yield Figure("`audit --model` of 64 replies of 96 tokens, against generating them", measured)


def scaling(folder: Path) -> Iterator[Figure]:
    for replies in (16, 160):
        cost = job("replay", SMOLLM, replies, 64, 0, folder / "scores.json")
        seconds = json.loads((folder / "scores.json").read_text())["seconds"]
        yield Figure(
            f"Replay of {replies} replies of 64 tokens",
            f"{seconds:.1f} s, {cost.gigabytes:.2f} GB",
        )


def large_models(folder: Path) -> Iterator[Figure]:
    wide, large, out = folder / "wide", folder / "large", folder / "scores.json"
    job("make_random_model", "wide", wide)
    peak = job("replay", wide, 1, 8000, 0, out).gigabytes
    yield Figure("One reply of 8,000 tokens, 150,000-token vocabulary", f"{peak:.2f} GB")
    job("make_random_model", "large", large)
    size, results = sum(file.stat().st_size for file in large.glob("*.safetensors")) / 1e9, []
    for limit in (3 * 10**9, 0):
        cost = job("replay", large, 2, 64, limit, out)
        results.append(json.loads(out.read_text()))
        how = "with `--max-memory 3GB`" if limit else "in memory"
        yield Figure(
            f"A random model of {size:.1f} GB, {how}",
            f"{cost.gigabytes:.2f} GB, {results[-1]['seconds']:.1f} s",
        )
    difference = max(abs(a - b) for a, b in zip(results[0]["logits"], results[1]["logits"], strict=True))
    yield Figure("… largest difference in a logit", f"{difference:.0e}")
