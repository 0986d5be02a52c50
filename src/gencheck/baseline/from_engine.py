"""Records a baseline from a trusted engine. Its tokens are known only by their text."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gencheck.baseline import probes as further
from gencheck.baseline import source_checks
from gencheck.baseline.from_reference import PATH_TOKENS, STORED_TOP
from gencheck.checks import main_probes
from gencheck.checks.chat.probes import chat_probes
from gencheck.checks.prober import Probe, Prober
from gencheck.engines.opening import opened
from gencheck.engines.registry import model_of
from gencheck.judging.loading import ScorerLoader
from gencheck.model.card import ModelCard
from gencheck.options import Options
from gencheck.records.baseline import LOGIT_UNIT, NO_RIVAL, Baseline, RecordedPath, RecordedProbe
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange
from gencheck.stats.thresholds import LEAST_JUDGED, UNSIMULATED_NOISE

Row = list[tuple[str, float]]

_END, _FURTHER = "", "further paths"
# With no logprobs every rival is taken to be this far behind, so that only the rate of forks counts.
_ASSUMED_LEAD = 0.7
_FAR_BEHIND = 8.0
_NO_TEMPLATE = re.compile(r"(no|provide a) chat.template|template (is )?not (found|set)", re.I)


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
        source_checks.require_a_pass(engine, baseline)
    return baseline


def _without_a_base_models_chats(exchanges: list[Exchange]) -> list[Exchange]:
    """Its server rightly refuses every chat, and says why."""
    chats = [exchange.reply for exchange in exchanges if exchange.request.messages]
    is_base_model = all(reply.refused and _NO_TEMPLATE.search(reply.error or "") for reply in chats)
    return [exchange for exchange in exchanges if not (is_base_model and exchange.request.messages)]


def _ask(prober: Prober) -> list[Exchange]:
    info = prober.info
    probes = main_probes.probes(prober.card, prober.plan.seed, info)
    if not prober.card and info.can("prompt"):  # Only a raw prompt can be taken up again after a fork.
        probes = [p for p in probes if p.request.messages and p.notes["closed"]] + main_probes.text_probes(
            prober.plan.seed
        )

    def sent(**settings: object) -> list[Exchange]:
        asked = [Probe(p.name, p.request.but(max_tokens=PATH_TOKENS, **settings), p.notes) for p in probes]
        return prober.send(main_probes.NAME, asked)

    if not info.can("logprobs"):
        return sent()
    exchanges = sent(logprobs=True, top_logprobs=STORED_TOP)
    failed = sum(not exchange.answered for exchange in exchanges)
    if failed <= (1 - LEAST_JUDGED) * len(exchanges):
        return exchanges
    plain = sent()  # Some servers refuse logprobs.
    return plain if sum(not exchange.answered for exchange in plain) < failed else exchanges


def _sent_alike(prober: Prober, main: Sequence[Exchange], probes: Sequence[Probe]) -> list[Exchange]:
    """With logprobs, if the main probes had them."""
    settings = main[0].request.settings.model_dump(include={"logprobs", "top_logprobs"})
    return prober.send(
        _FURTHER, [replace(p, request=prober.with_neutral_settings(p.request.but(**settings))) for p in probes]
    )


def _with_paths(probes: Sequence[RecordedProbe], baseline: Baseline) -> list[RecordedProbe]:
    """A check is left out if too little of it could be recorded, and a long prompt if the engine did not take it."""
    known = {path.prompt for path in baseline.further_paths}
    lacking = {probe.check for probe in probes if probe.request.prompt not in known and "mark" not in probe.notes}
    return [probe for probe in probes if probe.check not in lacking and probe.request.prompt in known]


def _baseline(
    main: Sequence[Exchange], others: Sequence[Exchange], info: EngineInfo, card: ModelCard | None, options: Options
) -> Baseline:
    ends, ids = {_END, *(card.end_tokens.values() if card else [])}, {_END: 0}

    def paths_of(exchanges: Sequence[Exchange]) -> Iterator[RecordedPath]:
        for exchange in (exchange for exchange in exchanges if exchange.answered):
            messages = exchange.request.messages
            prompt = exchange.request.prompt or (card.as_raw_prompt(messages) if card and messages else None)
            if rows := _rows(exchange, ends, source_checks.has_ended(exchange, card)):
                yield _path(exchange, prompt, rows, ids)

    paths, further_paths = list(paths_of(main)), list(paths_of(others))
    if not paths:
        raise GencheckError(f"{info.target} gave no text to record; turn its reasoning off, or record from --model.")
    return Baseline(
        model=options.model or info.served_name or info.target,
        source=f"{info.name} {info.version or ''}".strip(),
        parameters=info.parameters,
        has_real_ids=False,
        is_chat_model=any(path.messages for path in paths),
        end_tokens={0: ""},
        noise=UNSIMULATED_NOISE,
        own_noise=UNSIMULATED_NOISE[options.precision or info.precision or "bf16"],
        paths=paths,
        further_paths=further_paths,
        pieces={token: piece.encode("utf-8", "replace").decode("latin-1") for piece, token in ids.items()},
        chat=chat_probes(card, options.seed) if card else None,
    )


def _rows(exchange: Exchange, ends: set[str], has_ended: bool | None) -> list[Row]:
    """For each token, the best texts with their logprobs. The path ends where the text is no longer plain."""
    reply, rows, written = exchange.reply, list[Row](), ""
    entries = reply.logprobs or []
    if entries and all(len(entry.best) > 1 for entry in entries):
        for entry in entries:
            rivals = [(piece, value) for piece, value in entry.best if piece != entry.text]
            row = [
                (_END if piece in ends else piece, value)
                for piece, value in [(entry.text, entry.logprob or 0), *rivals]
            ]
            written += row[0][0]
            # A penalty, or a piece of a character, would make the path differ from the logprobs.
            if (
                not written.isascii()
                or not reply.text.lstrip().startswith(written.strip())
                or (rivals and rivals[0][1] > row[0][1])
            ):
                return rows
            rows.append(row)
        if rows[-1][0][0] == _END:
            return rows if written.strip() == reply.text.strip() else rows[:-1]
    else:
        words = re.findall(r" ?[A-Za-z]+| ?[^\sA-Za-z]|\s", reply.text)[: None if has_ended else -1]
        rows = [[(word, 0.0), (NO_RIVAL, -_ASSUMED_LEAD)] for word in words]
    return rows + [[(_END, 0.0), (NO_RIVAL, -_ASSUMED_LEAD)]] * bool(has_ended)


def _path(exchange: Exchange, prompt: str | None, rows: list[Row], ids: dict[str, int]) -> RecordedPath:
    rows = [(row + [(NO_RIVAL, row[-1][1])] * STORED_TOP)[:STORED_TOP] for row in rows]
    ends = [next((value for piece, value in row if piece == _END), row[-1][1] - _FAR_BEHIND) for row in rows]
    pieces = [row[0][0] for row in rows]
    return RecordedPath(
        name=exchange.probe,
        messages=exchange.request.messages,
        prompt=prompt,
        top_ids=[[ids.setdefault(piece, len(ids)) for piece, _ in row] for row in rows],
        top_logits=[[round(value / LOGIT_UNIT) for _, value in row] for row in rows],
        log_total=[0] * len(rows),
        end_logit=[round(value / LOGIT_UNIT) for value in ends],
        # Between a word and a space, any tokenizer splits the text as it was generated.
        resumable=[0, *(row for row in range(1, len(rows)) if pieces[row][:1] == " " and pieces[row - 1][-1:].strip())],
    )
