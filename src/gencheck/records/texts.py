"""Where two texts part."""

from os.path import commonprefix


def shared_length(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071 - these are not paths
