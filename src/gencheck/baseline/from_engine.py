"""Records a baseline from a trusted engine. Its tokens are known only by their text."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gencheck.baseline import probes as further
from gencheck.baseline import source_checks
from gencheck.baseline.from_reference import PATH_TOKENS
from gencheck.checks import main_probes
from gencheck.checks.chat.probes import chat_probes
from gencheck.checks.prober import Probe, Prober
from gencheck.engines.opening import opened
from gencheck.engines.registry import model_of
from gencheck.judging.loading import ScorerLoader
from gencheck.model.card import ModelCard
from gencheck.options import Options
from gencheck.records.baseline import STORED_TOP, Baseline, RecordedPath, RecordedProbe
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange
from gencheck.records.setup import Setup
from gencheck.scorers.baseline import BaselineScorer
from gencheck.scorers.engine_paths import END, path_of
from gencheck.stats.thresholds import LEAST_JUDGED, UNSIMULATED_NOISE

_FURTHER = "further paths"
_OPENINGS, _FIRST_TOKENS = 32, 4


def record_engine(target: object, options: Options, listener: Listener) -> Baseline:
    options = replace(options, model=options.model or model_of(target))
    card = ScorerLoader(options.for_scorer(target), listener).card
    own = further.own_requests(card, options)
    with opened(target, options.for_engine, options.for_launch, listener) as engine:
        exchanges = _ask(prober := Prober(engine, card, listener, options.for_probes))
        if not card:
            exchanges = _without_a_base_models_chats(exchanges)
        source_checks.require_sound_text(exchanges, engine.info.target, card)
        checks_probes = further.further_probes(card, options) if engine.info.can("prompt") else []
        asked = _sent_alike(prober, exchanges, further.for_own_paths(own, card))
        baseline = _baseline(
            [*exchanges, *asked],
            _sent_alike(prober, exchanges, further.for_their_paths(checks_probes)),
            engine.info,
            card,
            options,
        )
        baseline.probes = [*further.own_probes(own, baseline.paths, card), *_with_paths(checks_probes, baseline)]
        source_checks.require_every_kind(exchanges, baseline, engine.info.target)
        listener.stage("Checking the engine against its own baseline")
        repeats = source_checks.require_a_pass(engine, baseline).exchanges
    for place, noise in BaselineScorer(baseline, "").noise_by_path(repeats).items():
        baseline.paths[place].repeat_noise = noise
    return baseline


def _without_a_base_models_chats(exchanges: list[Exchange]) -> list[Exchange]:
    chats = [exchange.reply for exchange in exchanges if exchange.request.messages]
    is_base_model = all(reply.lacks_a_template for reply in chats)
    return [exchange for exchange in exchanges if not (is_base_model and exchange.request.messages)]


def _ask(prober: Prober) -> list[Exchange]:
    if not prober.card and prober.engine.has_a_foreign_template():
        prober.leave_chats_out()
    info = prober.info
    probes = main_probes.probes(prober.card, prober.plan.seed, info)
    if not prober.card and info.can("prompt"):  # Only a raw prompt can be taken up again after a fork.
        probes = [p for p in probes if p.request.messages and p.notes["closed"]]
        probes += main_probes.text_probes(prober.plan.seed)
    probes = [replace(probe, request=probe.request.but(max_tokens=PATH_TOKENS)) for probe in probes]

    def sent(**settings: object) -> list[Exchange]:
        asked = probes + _first_tokens(prober, probes) * bool(settings)
        asked = [replace(probe, request=prober.afresh(probe.request.but(**settings))) for probe in asked]
        return prober.send(main_probes.NAME, asked)

    if not info.can("logprobs"):
        return sent()
    exchanges = sent(logprobs=True, top_logprobs=STORED_TOP)
    failed = sum(not exchange.answered for exchange in exchanges)
    if failed <= (1 - LEAST_JUDGED) * len(exchanges):
        return exchanges
    plain = sent()  # Some servers refuse logprobs.
    return plain if sum(not exchange.answered for exchange in plain) < failed else exchanges


def _first_tokens(prober: Prober, others: Sequence[Probe]) -> list[Probe]:
    """A chat that cannot be taken up again after a fork still gives the logprobs of its first tokens."""
    if not prober.chats or (prober.card and prober.info.can("prompt")):
        return []
    seed, info, taken = prober.plan.seed, prober.info, [probe.request.messages for probe in others]
    chats = main_probes.probes(prober.card, seed, info) + main_probes.opening_probes(prober.card, seed, info, _OPENINGS)
    chats = [probe for probe in chats if probe.request.messages and probe.request.messages not in taken]
    return [replace(probe, request=probe.request.but(max_tokens=_FIRST_TOKENS)) for probe in chats]


def _sent_alike(prober: Prober, main: Sequence[Exchange], probes: Sequence[Probe]) -> list[Exchange]:
    """With logprobs, if the main probes had them."""
    settings = main[0].request.settings.model_dump(include={"logprobs", "top_logprobs"})
    requests = [prober.afresh(prober.with_neutral_settings(probe.request.but(**settings))) for probe in probes]
    return prober.send(_FURTHER, [replace(p, request=request) for p, request in zip(probes, requests, strict=True)])


def _with_paths(probes: Sequence[RecordedProbe], baseline: Baseline) -> list[RecordedProbe]:
    """A check is left out if too little of it could be recorded, and a long prompt if the engine did not take it."""
    known = {path.prompt for path in baseline.further_paths}
    lacking = {probe.check for probe in probes if probe.request.prompt not in known and "mark" not in probe.notes}
    return [probe for probe in probes if probe.check not in lacking and probe.request.prompt in known]


def _baseline(
    main: Sequence[Exchange], others: Sequence[Exchange], info: EngineInfo, card: ModelCard | None, options: Options
) -> Baseline:
    ids = {END: 0}

    def paths_of(exchanges: Sequence[Exchange]) -> Iterator[RecordedPath]:
        return filter(None, (path_of(exchange, card, ids) for exchange in exchanges if exchange.answered))

    paths, further_paths = list(paths_of(main)), list(paths_of(others))
    if not paths:
        raise GencheckError(f"{info.target} gave no text to record; turn its reasoning off, or record from --model.")
    return Baseline(
        model=options.model or info.served_name or info.target,
        source=f"{info.name} {info.version or ''}".strip(),
        parameters=info.parameters,
        has_real_ids=False,
        setup=Setup.of(info, main, options.precision),
        is_chat_model=any(path.messages for path in paths),
        end_tokens={0: ""},
        noise=UNSIMULATED_NOISE,
        own_noise=UNSIMULATED_NOISE[options.precision or info.precision or "bf16"],
        paths=paths,
        further_paths=further_paths,
        pieces={token: piece.encode("utf-8", "replace").decode("latin-1") for piece, token in ids.items()},
        chat=chat_probes(card, options.seed) if card else None,
    )
