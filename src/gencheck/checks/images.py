"""Does the model see the image that was sent? Their replies are replayed through its own processor and vision tower."""

from collections.abc import Sequence
from dataclasses import replace

from gencheck.checks import agreement
from gencheck.checks.base import Check, Judgement, require_low_noise
from gencheck.checks.prober import Probe, Prober
from gencheck.model.card import ModelCard
from gencheck.model.image_files import UnusableImage
from gencheck.records.exchange import IMAGES as NAME
from gencheck.records.exchange import Exchange
from gencheck.records.request import Request
from gencheck.records.skips import Inconclusive, Skip
from gencheck.scorers.logprobs import has_rivals
from gencheck.scorers.observations import Observations
from gencheck.scorers.remote import RemoteScorer
from gencheck.stats.mismatch import MOST_LOGPROBS
from gencheck.stats.thresholds import FEWEST_TOKENS

_TOKENS_WITH_LOGPROBS, _TOKENS = 24, 80
_ROUND = "round"
_UNEXPLAINED_FIX = (
    "Load the engine's vision tower at 16 bits, and check that it was made from this model. If it was, report it to "
    "the engine's maintainers; --markdown writes the report."
)


def _require_images(prober: Prober) -> ModelCard:
    card, info = prober.card, prober.info
    if not card or not card.processor:
        is_lost = card and card.gguf and info.can("images") and info.kind != "openai"
        raise Skip("it needs the source model as --model, not a GGUF file" if is_lost else "the model takes no images")
    if not info.can("messages", "images"):
        raise Skip("; ".join(filter(None, (f"{info.name} takes no images here", info.remedies.get("images")))))
    if prober.calibrated and isinstance(prober.calibrated.scorer, RemoteScorer):
        raise Skip("--reference cannot replay images")
    if why := card.processor.why_unusable:
        raise Skip(why)
    return card


def _probes(prober: Prober, number: int) -> list[Probe]:
    """Of one round. Those that the model's own processor refuses are left out."""
    from gencheck.checks.image_probes import SAME_TEXT, WIDE, probes

    card, made = _require_images(prober), probes(prober.random(f"{NAME}{number}"))
    first = probes(prober.random(f"{NAME}0"))[WIDE] if number else made[WIDE]
    made[SAME_TEXT] = first.with_images(made[SAME_TEXT].images)
    has_logprobs = any(map(has_rivals, prober.exchanges))
    settings = {"logprobs": True, "top_logprobs": MOST_LOGPROBS} if has_logprobs else {}
    limit = _TOKENS_WITH_LOGPROBS if has_logprobs else _TOKENS
    return [
        Probe(name, request.but(max_tokens=limit, **settings), {_ROUND: number})
        for name, request in made.items()
        if _is_processed(card, request)
    ]


def _is_processed(card: ModelCard, request: Request) -> bool:
    try:
        return bool(card.prompt_ids(request))
    except UnusableImage:
        return False


def ask(prober: Prober) -> None:
    """Where nothing is judged as the replies come, each probe is sent with a second image too."""
    _require_images(prober)
    if prober.calibrated:
        require_low_noise(prober.calibrated)
    probes = [probe for number in range(2 - prober.plan.stops_early) for probe in _probes(prober, number)]
    if not probes:
        raise Skip("the model's processor refuses each of the probes")
    if (first := prober.send(NAME, probes[:1], to_follow=len(probes) - 1)[0]).answered:
        prober.send(NAME, probes[1:], alone=True)
    elif refuses_images(first):
        raise Skip(f"the engine refuses images ({first.reply.error})")


def refuses_images(exchange: Exchange) -> bool:
    """Some say so with a 500."""
    return bool(exchange.request.images) and (exchange.reply.refused or "support" in (exchange.reply.error or ""))


def ask_to_confirm(prober: Prober, ids: Sequence[str]) -> None:
    """Other images of the kinds on which a cause was found. For the user's own image, that is every kind."""
    sent = {(exchange.probe, exchange.notes.get(_ROUND)) for exchange in prober.exchanges if exchange.check == NAME}
    kinds = {exchange.probe for exchange in prober.exchanges if exchange.id in ids}
    if not sent:
        ask(prober)
    else:
        prober.send(NAME, [p for p in _probes(prober, 1) if p.name in kinds and (p.name, 1) not in sent], alone=True)


def has_enough_tokens(inputs: Observations) -> bool:
    return len(inputs.on_images.choices(inputs.on_images.measured)) >= FEWEST_TOKENS


def judge(inputs: Observations) -> Judgement:
    if not (diagnosis := inputs.images):
        raise Skip("no reply to a prompt with an image could be replayed")
    require_low_noise(inputs)
    on_images = inputs.on_images
    try:
        judgement = agreement.judge(on_images)
    except Skip:
        if not (diagnosis.findings or diagnosis.unconfirmed):
            raise
        judgement = Judgement("", counts=(0, 0))
    for finding in judgement.findings:
        finding.params["images"], finding.fix = True, _UNEXPLAINED_FIX * (finding.id == "unexplained")
        finding.evidence.notes += ["--time-budget ended the search for its cause."] * diagnosis.is_out_of_time
    if diagnosis.unconfirmed and not any(
        found.severity == "error" for found in (*diagnosis.findings, *judgement.findings)
    ):
        name, summary = diagnosis.unconfirmed[0]
        raise Inconclusive(
            f"the reply {name} is not the model's, and its likely cause was not confirmed. {summary.rstrip('.')}"
        )
    return replace(
        judgement,
        checked="{} replies to prompts with images, {} tokens",
        findings=[*diagnosis.findings, *judgement.findings],
        counts=(len(on_images.main_replies), judgement.counts[1]),
    )


CHECK = Check(NAME, ("image-ignored", "image-preprocessing"), judge, ask, needs_the_model=True, needs_training=True)
