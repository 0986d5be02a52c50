"""One page with no script and no request. Hover, focus and the switch are CSS."""

import re
from dataclasses import dataclass
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from gencheck.records.catalogue import CATALOGUE
from gencheck.records.exchange import Exchange, ScoredToken
from gencheck.records.run import Run
from gencheck.reports import plots
from gencheck.reports import text as words

MOST_REPLIES, PER_FINDING, MOST_CHARACTERS = 24, 4, 3000
SHADES = (0.05, 0.5, 2.0)
_PNG = re.compile(r"data:image/png;base64,[A-Za-z0-9+/=]+")  # A run file may come from anyone.


@dataclass(frozen=True)
class Shown:
    """One token on the page."""

    text: str
    classes: str
    tip: str
    breaks_line: bool


def visible(text: str) -> str:
    return words.safe(text).replace("\n", "↵").replace("\t", "⇥")


def _shade(margin: float | None) -> int:
    return sum((margin or 0) > edge for edge in SHADES)


def _token(token: ScoredToken) -> Shown:
    under_cause = token.margin if token.margin_under_cause is None else token.margin_under_cause
    classes = (
        f"t d{_shade(token.margin)} c{_shade(under_cause)}" + " end" * token.end + " unjudged" * (token.margin is None)
    )
    verdict = "Not judged." if token.margin is None else "The reference's first choice."
    if token.margin:
        verdict = f"{token.margin:.2f} logits behind the reference's first choice."
    tip = "\n".join([verdict, *(f"{chance:4.0%}  “{visible(text)}”" for text, chance in token.expected)])
    return Shown(visible(token.text), classes, tip, token.text.endswith("\n"))


def _replies(run: Run) -> list[Exchange]:
    """Those that show a finding first."""
    by_id = {exchange.id: exchange for exchange in run.exchanges}
    spots = [finding.evidence.spot.exchange for finding in run.findings if finding.evidence.spot]
    named = [name for finding in run.findings for name in finding.exchanges[:PER_FINDING]]
    others = [exchange.id for exchange in run.exchanges[:200] if exchange.tokens or not run.reference]
    return [by_id[name] for name in dict.fromkeys([*spots, *named, *others]) if name in by_id][:MOST_REPLIES]


def render(run: Run) -> str:
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: words.safe(value) if type(value) is str else value,
    )
    folder, replies = files("gencheck.reports"), _replies(run)
    return environment.from_string(folder.joinpath("page.html").read_text("utf-8")).render(
        run=run,
        style=folder.joinpath("page.css").read_text("utf-8"),
        words=words,
        plots=plots,
        catalogue=CATALOGUE,
        visible=visible,
        is_png=_PNG.fullmatch,
        replies=[(exchange, [_token(token) for token in exchange.tokens or []]) for exchange in replies],
        has_cause=any(token.margin_under_cause is not None for exchange in replies for token in exchange.tokens or []),
        shades=SHADES,
        most_characters=MOST_CHARACTERS,
    )
