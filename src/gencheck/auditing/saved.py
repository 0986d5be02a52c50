"""Saved output from several files as one stream of exchanges, with what the files lack filled in."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from gencheck.readers.base import READ_FROM, BadLine, Fields
from gencheck.readers.echo import without_echo
from gencheck.readers.fields import REQUEST_ONLY
from gencheck.readers.sources import ReplyUnclear, Saved
from gencheck.readers.text_files import name_of
from gencheck.records.coverage import SAVED_REPLIES, Coverage
from gencheck.records.errors import GencheckError
from gencheck.records.exchange import Exchange
from gencheck.records.request import Request

MOST_BAD_LINES = 100
_REMEMBERED_IDS = 20_000
_MOST_NAMED = 6


class SavedReplies:
    """`given` holds the prompt and settings from the command line. Bad lines are counted as the files are read."""

    def __init__(self, files: Sequence[tuple[str, Saved]], given: Request) -> None:
        self._files, self._given = files, given
        self._first_bad_lines: list[str] = []
        self._bad = 0
        self._fields: dict[str, dict[Fields, None]] = {path: {} for path, _ in files}
        self.broken_off: str | None = None
        """Why a file could not be read to its end, so that nobody knows how much it holds."""

    @property
    def bad_lines(self) -> list[str]:
        more = self._bad - len(self._first_bad_lines)
        return self._first_bad_lines + [f"and {more:,} more"] * bool(more)

    @property
    def read_as(self) -> list[str]:
        """For each file: its format, and where the reply and the prompt were taken from."""
        lines = []
        for path, saved in self._files:
            replies, prompts = _names(self._fields[path])
            takes = f"; reply: {replies}; prompt: {prompts or 'none'}" if replies else ""
            lines.append(f"{name_of(path)}: " * (len(self._files) > 1) + saved.format + takes)
        return lines

    @property
    def unreadable(self) -> Coverage:
        return Coverage.of_counts(Counter({(SAVED_REPLIES, "unreadable"): self._bad}))

    def __iter__(self) -> Iterator[Exchange]:
        requests: dict[str, Request] = {}
        names: set[str] = set()
        fills, number = self._given.has_prompt or self._given.settings.given(), 0
        takes = {path: saved.takes for path, saved in self._files}
        for path, item in _requests_first(self._files):
            if isinstance(item, BadLine):
                self._note(path, item)
            elif item.probe == REQUEST_ONLY:
                requests[item.id] = item.request
            else:
                number += 1
                named, had_a_prompt = item.notes.pop(READ_FROM, None) or takes[path], item.request.has_prompt
                if requests and not item.request.has_prompt:
                    item.request = requests.get(item.id.partition("#")[0], item.request)
                if fills:
                    _fill(item, self._given)
                if named and len(self._fields[path]) < _MOST_NAMED:
                    given = ("--prompt" if fills else "the requests' file") if item.request.has_prompt else None
                    self._fields[path][named if had_a_prompt else Fields(named.reply, given)] = None
                item.id = f"{item.id}#{number}" if item.id in names else item.id or str(number)
                if len(names) < _REMEMBERED_IDS:
                    names.add(item.id)
                yield item
        if not number:
            raise GencheckError("The files hold requests but no replies; add the file with the replies.")

    def _note(self, path: str, line: BadLine) -> None:
        self._bad += 1
        if not line.number:
            self.broken_off = line.problem
        if self._bad <= MOST_BAD_LINES:
            self._first_bad_lines.append(f"{path}, line {line.number}: {line.problem}" if line.number else line.problem)


def _names(taken: Collection[Fields]) -> list[str]:
    return [" or ".join(dict.fromkeys(str(each[place]) for each in taken if each[place])) for place in (0, 1)]


def _requests_first(files: Sequence[tuple[str, Saved]]) -> Iterator[tuple[str, Exchange | BadLine]]:
    """A batch's input file is joined to its output file, in whichever order they were named."""
    firsts = [(path, next(saved.items, None), saved.items) for path, saved in files]
    for path, first, rest in sorted(firsts, key=lambda entry: getattr(entry[1], "probe", "") != REQUEST_ONLY):
        try:
            yield from ((path, item) for items in ([first] if first else [], rest) for item in items)
        except ReplyUnclear:
            raise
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
