"""How a run tells its caller what it is doing."""

from gencheck.records.finding import Finding

_LONGEST_IN_SECONDS = 100


class Listener:
    """Hears nothing. A front door overrides what it wants to show."""

    def stage(self, text: str) -> None:
        """What is being done now."""

    def progress(self, share: float, seconds: float) -> None:
        """How much of the current step is done, and how long that took."""

    def note(self, text: str) -> None:
        """Something worth keeping on the screen, such as the size of a download."""

    def command(self, text: str) -> None:
        """One for the user to paste."""
        self.note(text)

    def confirm(self, question: str, *, unasked: bool) -> bool:
        """`unasked` is the answer where there is nobody to ask."""
        return unasked

    def found(self, finding: Finding) -> None:
        """A finding made before the run's end. The final report may revise it."""


def duration(seconds: float) -> str:
    return f"{max(1, round(seconds))} s" if seconds < _LONGEST_IN_SECONDS else f"{seconds / 60:.0f} min"
