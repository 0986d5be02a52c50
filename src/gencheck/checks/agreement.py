"""Greedy replies against the reference: is the noise what this model and precision explain?"""

from random import Random

import numpy as np

from gencheck.checks import prompts
from gencheck.checks.base import Check, Judgement, Skip, finding
from gencheck.checks.probing import Probe
from gencheck.model.card import ModelCard
from gencheck.model.template import TemplateRefuses
from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import OWN_CASE, Exchange
from gencheck.records.finding import Finding, Measure
from gencheck.records.precision import describe_precision
from gencheck.records.request import Message, Request, Settings
from gencheck.records.run import Noise
from gencheck.scorers.assumption import DECLARED
from gencheck.scorers.evidence import Evidence
from gencheck.stats import budget
from gencheck.stats.noise import Choices, break_point, excess_nats, overall_noise, wild_chance

NAME = "agreement"
FEWEST_TOKENS = 24

_OPEN_TOKENS, _CLOSED_TOKENS = 72, 48
_LEAST_WILD_MARGIN = 1.5


def probes(card: ModelCard | None, seed: int, engine: EngineInfo | None = None, *, deep: bool = False) -> list[Probe]:
    """As an application would send them: a temperature of 0 and a limit, and nothing else."""
    seeds = [seed, seed + 1_000_003] if deep else [seed]
    if not (card.template if card else engine and engine.can("messages")):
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


def _chat_probes(card: ModelCard | None, seed: int, takes_raw: bool) -> list[Probe]:
    random = Random(f"{seed}:{NAME}0")
    chats, closed = prompts.open_chats(random), prompts.closed_chats(random)
    made = [_probe(name, messages, closed=True) for name, (messages, _) in closed.items()]
    made += [_probe(name, messages) for name, messages in chats.items()]
    if takes_raw:
        made += [_probe(name, text) for name, text in list(prompts.open_texts(random).items())[:4]]
    if card and takes_raw:
        # With the answer begun, even a model that reasons first comes to its end token.
        for name, (messages, answer) in list(prompts.closed_chats(random).items())[1:]:
            whole = card.as_raw_prompt([*messages, Message(role="assistant", content=answer)])
            made.append(
                _probe(f"{name}, templated", whole[: whole.rfind(answer)] + answer.rpartition(" ")[0], closed=True)
            )
    kept = [probe for probe in made if not card or _renders(card, probe)]
    # Each kind comes early, in case the run ends early.
    return [probe for start in range(4) for probe in kept[start::4]]


def _renders(card: ModelCard, probe: Probe) -> bool:
    try:
        return bool(card.prompt_ids(probe.request))
    except TemplateRefuses:
        return False


def judge(evidence: Evidence) -> Judgement:
    greedy = [exchange for exchange, _ in evidence.scored(evidence.greedy)]
    choices, allowance = evidence.choices(greedy), evidence.allowance
    if not greedy:
        raise Skip("no greedy reply with a known prompt could be replayed")
    declared = evidence.choices(greedy, DECLARED)
    scale = overall_noise(choices)
    findings = _unexplained(evidence, greedy, choices, scale)
    if len(declared) < FEWEST_TOKENS and not findings:
        raise Skip(f"only {len(declared)} greedy tokens could be compared; it takes {FEWEST_TOKENS}")
    noise = Noise(
        measured=overall_noise(declared),
        under_causes=scale if evidence.assumption != DECLARED else None,
        limit=allowance.limit,
        limit_for=allowance.precision,
        looks_like=allowance.looks_like(scale),
        expected=allowance.ladder(),
        tokens=len(declared),
        agreement=declared.agreement,
    )
    return Judgement(f"{len(declared):,} greedy tokens in {len(greedy)} replies", findings, noise)


def _exceeds(evidence: Evidence, choices: Choices, limit: float) -> bool:
    if excess_nats(choices, limit) > budget.nats("noise"):
        return True
    rate = 0.02 if evidence.reference.has_experts else 0.004
    return wild_chance(choices, max(8 * limit, _LEAST_WILD_MARGIN), rate) < budget.level("noise")


def _unexplained(evidence: Evidence, greedy: list[Exchange], choices: Choices, scale: float) -> list[Finding]:
    allowance = evidence.allowance
    # The user's own replies are also judged alone, so that the built-in probes do not dilute them.
    groups = [greedy, *([exchange] for exchange in greedy if exchange.check == OWN_CASE)]
    group = next((g for g in groups if _exceeds(evidence, evidence.choices(g), allowance.limit)), None)
    if group is None:
        return []
    if group is not greedy:
        choices = evidence.choices(group)
        scale = overall_noise(choices)
    is_error = _exceeds(evidence, choices, allowance.outer_limit)
    known = "were promised" if allowance.is_promised else "the engine seems to use" if allowance.is_known else ""
    allowed = describe_precision(allowance.precision) + (f", which {known}," if known else "")
    if allowance.precision == "own":
        allowed = "rounding with the engine's own weights"
    start = _start(evidence, group)
    where = f" from position {start} on" if start else ""
    surprise = choices.by_reply(np.minimum(choices.margins / allowance.limit, 10) - 1)
    worst = [group[index] for index in np.argsort(-surprise) if surprise[index] > 0] or group
    wild = int((choices.margins > max(8 * allowance.limit, _LEAST_WILD_MARGIN)).sum())
    measures = [Measure(name="noise", value=scale, limit=allowance.limit)]
    return [
        finding(
            "unexplained",
            f"The engine's choices stray further from the model's{where} than {allowed} can explain."
            + ("" if is_error else " A quantised KV cache would do this too."),
            worst,
            severity="error" if is_error else "warning",
            blame="engine" if is_error else "unknown",
            spot=evidence.worst_spot(group),
            measures=measures if scale > allowance.limit else [Measure(name="far-off tokens", value=wild)],
            value=round(scale, 3),
            position=start or 0,
            looks_like=allowance.looks_like(scale),
        )
    ]


def _start(evidence: Evidence, exchanges: list[Exchange]) -> int | None:
    scores = [evidence.reference.comparable(scores) for _, scores in evidence.scored(exchanges)]
    positions = np.concatenate([len(s.prompt) + np.flatnonzero(s.usable) for s in scores])
    return break_point(positions, np.concatenate([s.margins[s.usable] for s in scores]), evidence.allowance.limit)


_CAUSES = ("bos", "chat-template", "tokenizer", "rope-base", "rope-scale", "wrong-position", "repetition-penalty")
CHECK = Check(NAME, ("unexplained", "weights", *_CAUSES), judge, depth="quick")
