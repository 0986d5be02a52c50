"""Saved output from several files as one stream of exchanges, with what the files lack filled in."""

from collections.abc import Iterator, Sequence

from gencheck.readers.base import BadLine
from gencheck.readers.echo import without_echo
from gencheck.readers.fields import REQUEST_ONLY
from gencheck.readers.sources import Saved
from gencheck.records.errors import GencheckError
from gencheck.records.exchange import Exchange
from gencheck.records.request import Request
from gencheck.records.run import Run

MOST_BAD_LINES = 100
_REMEMBERED_IDS = 20_000


def exchanges_of(files: Sequence[tuple[str, Saved]], given: Request, run: Run) -> Iterator[Exchange]:
    """`given` holds the prompt and settings from the command line. Bad lines are noted in `run`."""
    requests: dict[str, Request] = {}
    names: set[str] = set()
    settings, number, bad = given.settings.given(), 0, 0
    for path, item in _requests_first(files):
        if isinstance(item, BadLine):
            if (bad := bad + 1) <= MOST_BAD_LINES:
                run.unreadable.append(f"{path}, line {item.number}: {item.problem}" if item.number else item.problem)
        elif item.probe == REQUEST_ONLY:
            requests[item.id] = item.request
        elif not item.is_redacted:
            number += 1
            if requests and not item.request.has_prompt:
                item.request = requests.get(item.id.partition("#")[0], item.request)
            if given.has_prompt or settings:
                _fill(item, given)
            item.id = f"{item.id}#{number}" if item.id in names else item.id or str(number)
            if len(names) < _REMEMBERED_IDS:
                names.add(item.id)
            yield item
    if bad > MOST_BAD_LINES:
        run.unreadable.append(f"and {bad - MOST_BAD_LINES:,} more")
    if not number:
        raise GencheckError("The files hold requests but no replies; add the file with the replies.")


def _requests_first(files: Sequence[tuple[str, Saved]]) -> Iterator[tuple[str, Exchange | BadLine]]:
    """A batch's input file is joined to its output file, in whichever order they were named."""
    firsts = [(path, next(saved.items, None), saved.items) for path, saved in files]
    for path, first, rest in sorted(firsts, key=lambda entry: getattr(entry[1], "probe", "") != REQUEST_ONLY):
        try:
            yield from ((path, item) for items in ([first] if first else [], rest) for item in items)
        except GencheckError as error:  # What was read before the file broke off is still judged.
            yield path, BadLine(0, str(error))


def _fill(exchange: Exchange, given: Request) -> None:
    request = exchange.request
    if given.has_prompt and not request.has_prompt:
        request = given.but(settings=request.settings)
        if given.prompt:
            whole, exchange.reply.text = exchange.reply.text, without_echo(given.prompt, exchange.reply.text)
            exchange.notes["echoes_prompt"] = exchange.notes.get("echoes_prompt") or whole != exchange.reply.text
    exchange.request = request.but(**given.settings.given() | request.settings.given())
