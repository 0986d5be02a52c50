"""How a run tells its caller what it is doing."""

from gencheck.records.finding import Finding


class Listener:
    """Hears nothing. A front door overrides what it wants to show."""

    def stage(self, text: str) -> None:
        """What is being done now."""

    def note(self, text: str) -> None:
        """Something worth keeping on the screen, such as the size of a download."""

    def found(self, finding: Finding) -> None:
        """A finding made before the run's end. The final report may revise it."""
