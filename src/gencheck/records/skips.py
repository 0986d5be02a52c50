"""How a check or a lint rule says that it cannot be made."""


class Skip(Exception):
    """The check cannot be made. The message says why."""


class Inconclusive(Skip):
    """The check cannot be made for a reason that leaves the engine in doubt, so the run cannot pass."""
