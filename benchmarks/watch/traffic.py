"""Real llama-server behind the relay and OpenAI's client: sound, restarted with a fault, and one bad replica."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count, cycle, islice
from pathlib import Path
from random import Random

import openai

from benchmarks.speed.measuring import Figure
from gencheck.checks import prompts
from rig.ggufs import gguf_file
from rig.loopback import proxy
from rig.paths import HOME, SMOLLM
from rig.servers import llama_server
from rig.watching import Watching, wait_for, watching

SOUND_REPLIES = HOME / "watch" / "sound.jsonl"
_FLAGS, _FAULT = ("-c", "2048", "-np", "1"), ("--rope-scaling", "linear", "--rope-scale", "2")
_SOUND, _MOST_FAULTY, _TOKENS = 150, 50, 64


def _chats(seed: int) -> Iterator[list[dict[str, str]]]:
    random = Random(seed)
    for _ in count():
        chats = [*prompts.open_chats(random).values(), *(chat for chat, _ in prompts.closed_chats(random).values())]
        yield from ([{"role": turn.role, "content": turn.content} for turn in chat] for chat in chats)


class _Clients:
    """Each reply is judged before the next is asked for, so that the counts do not depend on the machine."""

    def __init__(self, watch: Watching, seed: int) -> None:
        self.watch, self.sent, self.log = watch, 0, list[str]()
        self._client, self._chats = openai.OpenAI(base_url=f"{watch.url}/v1", api_key="none"), _chats(seed)
        self._streams = cycle((False, True))

    def send(self) -> None:
        body = {"model": "model", "messages": next(self._chats), "temperature": 0.7, "max_tokens": _TOKENS}
        try:
            answer = self._client.chat.completions.create(**body, stream=(streams := next(self._streams)))
            choices = [chunk.choices[0] for chunk in answer if chunk.choices] if streams else answer.choices
            text = "".join((choice.delta if streams else choice.message).content or "" for choice in choices)
            self.log.append(json.dumps(body | {"output": text, "finish_reason": choices[-1].finish_reason}))
        except openai.APIError:  # Such as on a reply that is not UTF-8.
            pass
        self.sent += 1
        self.watch.wait_until_judged(self.sent, 900)

    def until_the_alarm(self, most: int) -> str:
        start = self.sent
        while self.sent - start < most and not self.watch.alarms:
            self.send()
        try:
            found = wait_for(lambda: self.watch.alarms, 600 * self.watch.metric("gencheck_evidence_ratio"))[0]
        except TimeoutError:
            return f"no alarm in {most} replies"
        alarm = found["alarm"]
        since = alarm["first_reply"] - start
        what = f"{found['id']} {found['params'].get('value')} on {alarm['slice'] or 'all traffic'}"
        return f"{what}, after at most {self.sent - start} replies; dated to reply {since}"


def restart(folder: Path, seed: int) -> Iterator[Figure]:
    with ExitStack() as engine:
        url = engine.enter_context(llama_server(gguf_file(), *_FLAGS))
        with watching(folder, "--upstream", url, "--model", SMOLLM) as watch:
            clients = _Clients(watch, seed)
            for _ in range(_SOUND):
                clients.send()
            yield Figure("Sound traffic at temperature 0.7", f"{len(watch.alarms)} alarms in {clients.sent} replies")
            SOUND_REPLIES.parent.mkdir(parents=True, exist_ok=True)
            SOUND_REPLIES.write_text("\n".join(clients.log) + "\n")
            engine.close()
            engine.enter_context(llama_server(gguf_file(), *_FLAGS, *_FAULT, port=int(url.rpartition(":")[2])))
            yield Figure("After a restart with a RoPE scale of 2", clients.until_the_alarm(_MOST_FAULTY))


def replicas(folder: Path, seed: int) -> Iterator[Figure]:
    """Three of the four replicas are one process."""
    with llama_server(gguf_file(), *_FLAGS) as sound, llama_server(gguf_file(), *_FLAGS, *_FAULT) as faulty:
        names = Random(seed).sample("abcd", 4)
        urls = dict(sorted(zip(names, (faulty, *islice(cycle([sound]), 3)), strict=True)))
        with proxy(urls) as url, watching(folder, "--upstream", url, "--model", SMOLLM) as watch:
            yield Figure(
                f"Replica {names[0]} of four has that fault", _Clients(watch, seed).until_the_alarm(4 * _MOST_FAULTY)
            )
