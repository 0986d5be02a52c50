"""The greedy probes that every run sends. The noise is measured on their replies."""

from random import Random

from gencheck.checks import prompts
from gencheck.checks.prober import Probe
from gencheck.model.card import ModelCard
from gencheck.model.template import TemplateRefuses
from gencheck.records.engine_info import EngineInfo
from gencheck.records.message import Message
from gencheck.records.request import Request, Settings

NAME = "agreement"

SECOND_SEED = 1_000_003
"""It is added to the seed for a further set of probes."""

_OPEN_TOKENS, _CLOSED_TOKENS = 72, 48


def probes(card: ModelCard | None, seed: int, engine: EngineInfo | None = None, *, deep: bool = False) -> list[Probe]:
    """As an application would send them: a temperature of 0 and a limit, and nothing else."""
    seeds = [seed, seed + SECOND_SEED] if deep else [seed]
    if not (card.chats_on(engine) if card else engine and engine.can("messages")):
        return [probe for each in seeds for probe in text_probes(each)]
    takes_raw = not engine or engine.can("prompt") or engine.can("prompt_ids")
    return [probe for each in seeds for probe in _chat_probes(card, each, takes_raw)]


def _probe(name: str, prompt: str | list[Message], *, closed: bool = False) -> Probe:
    settings = Settings(temperature=0, max_tokens=_CLOSED_TOKENS if closed else _OPEN_TOKENS)
    form = {"prompt": prompt} if isinstance(prompt, str) else {"messages": prompt}
    return Probe(name, Request.model_validate({**form, "settings": settings}), {"closed": closed})


def text_probes(seed: int) -> list[Probe]:
    random = Random(f"{seed}:{NAME}0")
    return [
        *(_probe(name, text) for name, text in prompts.open_texts(random).items()),
        *(_probe(name, text, closed=True) for name, text in prompts.closed_texts(random).items()),
    ]


def opening_probes(card: ModelCard | None, seed: int, engine: EngineInfo, count: int) -> list[Probe]:
    """Raw prompts if the engine takes them. In a chat, the heading goes first if the template has room for it."""
    made = []
    for heading, text in prompts.headed_texts(Random(f"{seed}:openings"), count):
        forms: list[str | list[Message]] = [whole := f"{heading}\n\n{text}"]
        if not (engine.can("prompt") or engine.can("prompt_ids")):
            system = Message(role="system", content=heading)
            forms = [[system, Message(role="user", content=text)], [Message(role="user", content=whole)]]
        made += [p for form in forms if (p := _probe("opening", form)) and (not card or _renders(card, p))][:1]
    return made


def _chat_probes(card: ModelCard | None, seed: int, takes_raw: bool) -> list[Probe]:
    random = Random(f"{seed}:{NAME}0")
    chats, closed = prompts.open_chats(random), prompts.closed_chats(random)
    made = [_probe(name, messages, closed=True) for name, (messages, _) in closed.items()]
    made += [_probe(name, messages) for name, messages in chats.items()]
    if takes_raw:
        made += [_probe(name, text) for name, text in list(prompts.open_texts(random).items())[:4]]
    if card and card.template and takes_raw:
        # With the answer begun, even a model that reasons first comes to its end token.
        for name, (messages, answer) in list(prompts.closed_chats(random).items())[1:]:
            whole = card.as_raw_prompt([*messages, Message(role="assistant", content=answer)])
            made.append(
                _probe(f"{name}, templated", whole[: whole.rfind(answer)] + answer.rpartition(" ")[0], closed=True)
            )
    kept = [probe for probe in made if not (card and card.template) or _renders(card, probe)]
    # Each kind comes early, in case the run ends early.
    return [probe for start in range(4) for probe in kept[start::4]]


def _renders(card: ModelCard, probe: Probe) -> bool:
    try:
        return bool(card.prompt_ids(probe.request))
    except TemplateRefuses:
        return False
