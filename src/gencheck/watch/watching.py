"""A whole watch, of a log or as a relay."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress
from os import PathLike

from gencheck.judging.loading import ScorerLoader
from gencheck.readers.base import Fields
from gencheck.records.events import Listener
from gencheck.records.run import Run
from gencheck.records.secrets import learn_keys
from gencheck.server.listening import listen
from gencheck.watch.addresses import Upstream
from gencheck.watch.judge_process import JudgeProcess
from gencheck.watch.logs import Log
from gencheck.watch.metrics import serving_metrics
from gencheck.watch.relay import Relay
from gencheck.watch.settings import Watch
from gencheck.watch.watcher import Watcher


def require_source(watch: Watch) -> list[str | PathLike[str] | None]:
    """Refuses a mistyped one. Gives the files that the watch reads."""
    learn_keys(watch.source)
    if watch.is_relay:
        Upstream(watch.source, watch.host)
    return watch.options.require_inputs(None if watch.is_relay else watch.source)


def watch_log(watch: Watch, listener: Listener, announce: Callable[[Run], None]) -> Run:
    log = Log(watch.source, Fields(watch.options.reply_field, watch.options.prompt_field), watch.replica_field)
    watcher = Watcher(watch, listener, announce)
    with serving_metrics(watcher.counts, watch.host, watch.metrics_port) as port:
        listener.note(f"Metrics are on {_url(watch.host, port)}/metrics")
        return watcher.consume(log.traffic(), log.stop)


def watch_as_relay(watch: Watch, listener: Listener, announce: Callable[[Run], None]) -> Run:
    ScorerLoader(watch.options.for_scorer(), listener).card  # noqa: B018 - a wrong --model is refused before any traffic
    with listen(watch.host, watch.port) as socket:
        judge = JudgeProcess(watch, listener, announce)

        async def until_stopped() -> None:
            stops = asyncio.Queue[None]()
            for number in (signal.SIGINT, signal.SIGTERM):
                with suppress(NotImplementedError):
                    asyncio.get_running_loop().add_signal_handler(number, stops.put_nowait, None)
            listener.note(f"Relaying {_url(watch.host, socket.getsockname()[1])} to {watch.source}")
            await Relay(Upstream(watch.source, watch.host), judge.hand_over, listener.note).serve(socket, stops)

        on_sigterm = signal.getsignal(signal.SIGTERM)
        with serving_metrics(judge.counts, watch.host, watch.metrics_port) as port, suppress(KeyboardInterrupt):
            listener.note(f"Metrics are on {_url(watch.host, port)}/metrics")
            asyncio.run(until_stopped())
        signal.signal(signal.SIGTERM, on_sigterm)  # asyncio leaves it fatal, which would cost the verdict.
        return judge.finish()


def _url(host: str, port: int) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"
