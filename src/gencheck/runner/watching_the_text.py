"""Says at once what is plain from the text, while the engine is still being asked."""

from gencheck.checks import text
from gencheck.checks.prober import Prober
from gencheck.model.card import ModelCard
from gencheck.scorers.observations import Observations

_WATCHED = 16  # The latest replies are enough, and keep a long list of prompts from being read over and over.


class TextWatch:
    def __init__(self, card: ModelCard | None) -> None:
        self.end_tokens = card.end_tokens if card else {}
        self._seen: set[str] = set()

    def has_seen(self, finding_id: str) -> bool:
        return finding_id in self._seen

    def look(self, prober: Prober) -> None:
        latest = Observations(tuple(prober.exchanges[-_WATCHED:]), prober.info, end_tokens=self.end_tokens)
        for finding in text.beyond_doubt(latest):
            if finding.id not in self._seen:
                self._seen.add(finding.id)
                prober.listener.found(finding)
