"""Counts which shapes follow which in sound replies: python -m rig.count_shapes FILE...

The files are any that `audit` reads. Those behind the counts in the source are named in docs/benchmarks.md.
"""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise

from gencheck.checks.defects.replies import defect_in
from gencheck.checks.defects.surprise import COUNTS, START, pieces_of, shape_of
from gencheck.readers.sources import read_saved
from gencheck.records.exchange import Exchange

_CHARACTERS = 2000  # Of each reply, so that no long table outweighs the others.


def count_shapes(files: Iterable[str]) -> None:
    following: dict[str, Counter[str]] = defaultdict(Counter)
    items = (item for file in files for item in read_saved(file).items)
    for exchange in (item for item in items if isinstance(item, Exchange) and not defect_in(item)):
        for before, shape in pairwise([START, *map(shape_of, pieces_of(exchange.reply.text[:_CHARACTERS]))]):
            following[before][shape] += 1
    COUNTS.write_text(json.dumps(following, ensure_ascii=False, sort_keys=True, separators=(",", ":")) + "\n", "utf-8")


if __name__ == "__main__":
    count_shapes(sys.argv[1:])
