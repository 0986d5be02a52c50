"""python -m benchmarks.on_vllm: a default run on one vLLM server, by this commit and then by the last release."""

from benchmarks.kept import source_commit
from benchmarks.page import findings_in_words, table, write_section
from benchmarks.release import RELEASE, run_of
from rig.paths import SMOLLM
from rig.python_servers import vllm_server

_HEADER = "Commit", "Result", "Requests", "Seconds", "Of them, waiting for the engine"


def _row(commit: str, url: str, seed: int) -> tuple[object, ...]:
    run = run_of(commit, url, "--model", SMOLLM, "--seed", str(seed))
    result = f"{run.verdict} {findings_in_words(run.findings)}".strip()
    return f"`{commit}`", result, len(run.exchanges), round(run.seconds["total"]), round(run.seconds["engine"])


if __name__ == "__main__":
    with vllm_server() as url:  # Each has a seed of its own, or the second would find its prompts in the cache.
        rows = [_row(commit, url, seed) for seed, commit in enumerate((source_commit(), RELEASE))]
    write_section("vllm", text := table(_HEADER, rows))
    print(text)
