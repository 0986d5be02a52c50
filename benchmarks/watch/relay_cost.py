"""What the relay adds to a streamed reply, and its memory over many replies."""

import asyncio
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import aiohttp
import psutil
from aiohttp import web

from benchmarks.speed.measuring import Figure
from gencheck.checks import prompts
from rig.ggufs import gguf_file
from rig.servers import llama_server
from rig.watching import Watching, watching
from tests.tiny import make_model

_CLIENTS, _TOKENS, _ROUNDS = 32, 48, 5
_MARKS = (10_000, 100_000)


async def _seconds(url: str, bodies: list[dict[str, Any]]) -> list[float]:
    async def client(session: aiohttp.ClientSession) -> None:
        while bodies:
            started = time.monotonic()
            async with session.post(f"{url}/v1/completions", json=bodies.pop()) as answer:
                async for _ in answer.content.iter_any():
                    pass
            seconds.append(time.monotonic() - started)

    seconds: list[float] = []
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(*(client(session) for _ in range(_CLIENTS)))
    return seconds


def overhead(folder: Path, seed: int) -> Iterator[Figure]:
    """The engine, the clients, the relay and its text checks share the machine. Nothing is replayed."""
    random = Random(seed)
    texts = [text for _ in range(_CLIENTS) for text in prompts.open_texts(random).values()][:_CLIENTS]
    settings = {"max_tokens": _TOKENS, "temperature": 0, "ignore_eos": True, "stream": True, "cache_prompt": False}
    with (
        llama_server(gguf_file(), "-c", "16384", "-np", str(_CLIENTS)) as url,
        watching(folder, "--upstream", url) as watch,
    ):
        means: dict[str, list[float]] = {url: [], watch.url: []}
        for number in range(1 + _ROUNDS):
            for target in list(means)[:: (-1) ** number]:
                seconds = asyncio.run(_seconds(target, [{"prompt": text, **settings} for text in texts]))
                means[target] += [statistics.mean(seconds)] * bool(number)  # The first round warms up.
                watch.wait_until_judged(_CLIENTS * (number + (target != url)))
    direct, relayed = map(statistics.median, means.values())
    measured = f"{relayed:.2f} s against {direct:.2f} s direct ({relayed / direct - 1:+.1%})"
    yield Figure(f"A streamed reply of {_TOKENS} tokens at {_CLIENTS} clients", measured)


def _megabytes(watch: Watching) -> str:
    relay = psutil.Process(watch.process.pid)
    others = sum(process.memory_info().rss for process in relay.children())
    return f"{relay.memory_info().rss / 1e6:.0f} MB relay, {others / 1e6:.0f} MB judging"


def memory(folder: Path, seed: int) -> Iterator[Figure]:
    """A stand-in answers at once, far faster than even a tiny model is replayed. Every reply is another."""
    random, texts = Random(seed), list(prompts.open_texts(Random(seed)).values())

    async def answer(request: web.BaseRequest) -> web.Response:
        await request.read()
        choice = {"text": f"{random.choice(texts)} {random.random()}", "finish_reason": "length"}
        headers = {"X-Replica": str(random.randrange(1000))}
        return web.json_response(
            {"choices": [choice]}, status=200 if request.method == "POST" else 404, headers=headers
        )

    async def measure() -> list[Figure]:
        await (runner := web.ServerRunner(web.Server(answer))).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        url, figures, sent = f"http://127.0.0.1:{runner.addresses[0][1]}", [], 0
        with watching(folder, "--upstream", url, "--model", make_model(folder / "model")) as watch:
            for mark in _MARKS:
                while sent < mark:
                    bodies = [{"prompt": f"Tell {sent + n}", "temperature": 5, "max_tokens": 8} for n in range(2000)]
                    sent += len(await _seconds(watch.url, bodies))
                    while watch.metric("gencheck_replies_total") < sent - 2000:
                        await asyncio.sleep(0.1)
                await asyncio.to_thread(watch.wait_until_judged, sent)
                replayed = watch.metric("gencheck_outcomes_total", outcome="judged")
                figures.append(Figure(f"Memory after {sent:,} replies ({replayed:,.0f} replayed)", _megabytes(watch)))
        await runner.cleanup()
        return figures

    yield from asyncio.run(measure())
