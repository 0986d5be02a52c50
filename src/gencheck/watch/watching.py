"""A whole watch, of a log or as a relay."""

import asyncio
import signal
from contextlib import suppress
from urllib.parse import urlsplit

from gencheck.judging.loading import ScorerLoader
from gencheck.readers.base import Fields
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.run import Run
from gencheck.records.secrets import learn_keys
from gencheck.server.listening import listen
from gencheck.watch import logs
from gencheck.watch.metrics import serving_metrics
from gencheck.watch.settings import Watch
from gencheck.watch.watcher import Watcher


def watch_log(watch: Watch, listener: Listener) -> Run:
    lines, chosen = logs.lines_of_log(watch.source), Fields(watch.options.reply_field, watch.options.prompt_field)
    watcher = Watcher(watch, listener)
    with serving_metrics(watcher.counts, watch.host, watch.metrics_port) as port:
        listener.note(f"Metrics are on {_url(watch.host, port)}/metrics")
        return watcher.consume(logs.traffic_in(lines, watch.source, chosen, watch.replica_field))


def watch_as_relay(watch: Watch, listener: Listener) -> Run:
    from gencheck.watch.judge_process import JudgeProcess
    from gencheck.watch.relay import Relay

    learn_keys(watch.source)
    if not _is_a_base_url(watch.source):
        raise GencheckError(
            "--upstream takes the engine's base URL, with no user or query; write it as http://HOST:PORT."
        )
    ScorerLoader(watch.options.for_scorer(), listener).card  # noqa: B018 - a wrong --model is refused before any traffic
    with listen(watch.host, watch.port) as socket:
        judge = JudgeProcess(watch, listener)

        async def until_stopped() -> None:
            stopped = asyncio.Event()
            with suppress(NotImplementedError):
                for number in (signal.SIGINT, signal.SIGTERM):
                    asyncio.get_running_loop().add_signal_handler(number, stopped.set)
            listener.note(f"Relaying {_url(watch.host, socket.getsockname()[1])} to {watch.source}")
            await Relay(watch.source, judge.hand_over).serve(socket, stopped)

        with serving_metrics(judge.counts, watch.host, watch.metrics_port) as port, suppress(KeyboardInterrupt):
            listener.note(f"Metrics are on {_url(watch.host, port)}/metrics")
            asyncio.run(until_stopped())
        return judge.finish()


def _is_a_base_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return (
            parts.scheme in ("http", "https")
            and bool(parts.hostname)
            and parts.port != 0
            and not (parts.query or "@" in parts.netloc)
        )
    except ValueError:
        return False


def _url(host: str, port: int) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"
