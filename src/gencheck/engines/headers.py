"""The user's own HTTP headers, as a gateway may want them."""

import re
from collections.abc import Collection, Sequence

from gencheck.records.errors import GencheckError
from gencheck.records.secrets import keys_in_a_value, learn_keys, learn_values

_HEADER = re.compile(r"\s*([\w!#$%&'*+.^`|~-]+):\s*([ -~]*?)\s*", re.ASCII)
_NEVER_SECRET = ("accept", "accept-encoding", "content-type", "host", "user-agent")
_SET_BY_THE_CLIENT = ("content-length", "transfer-encoding")


def parse_headers(lines: Sequence[str], public: Collection[str | None] = ()) -> tuple[tuple[str, str], ...]:
    """Any header may be a gateway's key, so each value that is not part of a `public` name is hidden from now on."""
    learn_keys(*lines)
    headers = []
    for number, line in enumerate(lines, 1):
        if not (match := _HEADER.fullmatch(line)) or match[1].lower() in _SET_BY_THE_CLIENT:
            raise GencheckError(f"Header {number} cannot be sent; write it as --header 'NAME: VALUE', in ASCII.")
        if match[1].lower() not in _NEVER_SECRET:
            values = keys_in_a_value(match[2])
            learn_values(*(value for value in values if not any(value in name for name in public if name)))
        headers.append((match[1], match[2]))
    return tuple(headers)
