"""Where two texts part, and whether one is the other with something left out."""

from os.path import commonprefix


def shared_length(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071 - these are not paths


def is_subsequence(short: str, long: str) -> bool:
    remaining = iter(long)
    return all(character in remaining for character in short)
