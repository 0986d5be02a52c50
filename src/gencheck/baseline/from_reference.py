"""Records a baseline from the reference."""

import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from typing import Any

import numpy as np

from gencheck.baseline import probes as further
from gencheck.causes.table import for_a_baseline
from gencheck.checks import main_probes
from gencheck.checks.chat.probes import chat_probes
from gencheck.checks.prober import Probe
from gencheck.judging.loading import ScorerLoader
from gencheck.model.card import ModelCard
from gencheck.options import Options
from gencheck.records.baseline import LOGIT_UNIT, STORED_TOP, Baseline, RecordedCause, RecordedPath
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.precision import PRECISIONS
from gencheck.records.request import Request
from gencheck.records.scores import Floats, Scores
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis, WrongSlot, edited_prompt
from gencheck.scorers.local import LocalScorer
from gencheck.scorers.prompt_edits import OwnTemplate
from gencheck.stats.noise import noise_between

PATH_TOKENS = 48
_SHIFTED_TOP = 5
_AFTER_THE_END = 6
_CHARACTERS_IN_A_BATCH = 1500
# Fixed, so that a baseline is the same bytes on any day.
_RECORDED_DAY, _ANOTHER_DAY = datetime(2025, 6, 15), datetime(2031, 11, 28)
_SPARE_TOKENS = 64


def record_reference(options: Options, listener: Listener) -> Baseline:
    loader, seed = ScorerLoader(options.for_scorer(), listener), options.seed
    own = further.own_requests(loader.card, options)
    loader.start(EngineInfo())
    scorer, card = loader.scorer(), loader.card
    if not card or not isinstance(scorer, LocalScorer):
        raise GencheckError("There is nothing to record from; give --model, or --from with a trusted engine.")
    card = scorer.card = card.on(_RECORDED_DAY)
    probes = [replace(p, request=p.request.but(max_tokens=PATH_TOKENS)) for p in main_probes.probes(card, seed)]
    for probe in further.for_own_paths(own, card):
        # The causes lengthen a prompt a little, and the path goes on after its end.
        room = scorer.context_length - len(card.prompt_ids(probe.request)) - _SPARE_TOKENS
        if room < 1:
            raise GencheckError(
                f"{probe.name.capitalize()} leaves no room for a reply in the {scorer.context_length:,} tokens "
                "that the reference takes; shorten it, or leave it out."
            )
        probes.append(
            replace(probe, request=probe.request.but(max_tokens=min(room, probe.request.settings.max_tokens or room)))
        )
    exchanges, after_ends = _generated(scorer, probes, listener, "Generating the main paths")
    listener.stage("Replaying the paths under each precision and cause")
    causes = {cause.name: (cause, assumed) for cause, assumed in _likeliest_causes(card) if scorer.can(assumed)}
    declared, *others = scorer.score_under(exchanges, [NO_FAULT, *(assumed for _, assumed in causes.values())])
    paths = [
        _path(card, probe, scores, after_end, {name: row[index] for name, row in zip(causes, others, strict=True)})
        for index, (probe, scores, after_end) in enumerate(zip(probes, declared, after_ends, strict=True))
        if scores
    ]
    pad = card.pad_id if card.pad_id is not None else next(iter(card.end_tokens), 0)
    slots = [NO_FAULT.but(slot=WrongSlot(padding, 1)) for padding in ((pad,), (pad,) * 3, (pad,) * 8, ())]
    for path, *wrong in zip(paths, *scorer.score_under(exchanges, slots), strict=True):
        path.wrong_starts = sorted({int(scores.top_ids[0, 0]) for scores in wrong if scores} - {path.top_ids[0][0]})
    checks_probes = further.further_probes(card, options)
    further_paths = _further_paths(scorer, further.for_their_paths(checks_probes), listener)
    tokens = {t for path in paths for row in (path.prompt_ids or [], path.wrong_starts) for t in row} | set(
        card.end_tokens
    )
    tokens |= {token for path in (*paths, *further_paths) for row in path.top_ids for token in row}
    return Baseline(
        model=card.name,
        source=scorer.description,
        parameters=scorer.reference.parameters,
        is_chat_model=scorer.is_chat_model,
        has_experts=scorer.has_experts,
        end_tokens=card.end_tokens,
        pad_id=card.pad_id,
        noise={precision: round(scorer.expected_noise(precision, exchanges), 4) for precision in PRECISIONS},
        own_noise=round(math.hypot(scorer.own_noise(exchanges), _noise_of_the_date(scorer, exchanges)), 4),
        causes=[cause for cause, _ in causes.values()],
        paths=paths,
        pieces={token: scorer.piece(token).decode("latin-1") for token in sorted(tokens)},
        chat=chat_probes(card, seed),
        probes=[*further.own_probes(own, paths, card), *checks_probes],
        further_paths=further_paths,
    )


def _generated(
    scorer: LocalScorer, probes: Sequence[Probe], listener: Listener, stage: str
) -> tuple[list[Exchange], list[str]]:
    """The reference's own replies, and what it would write after the end of each."""
    exchanges, after_ends = list[Exchange](), []
    for (length, _), group in groupby(probes, lambda probe: _batch_of(probe.request)):
        batch = list(group)
        listener.stage(f"{stage}: {len(exchanges)} of {len(probes)} done")
        paths = scorer.greedy_paths([probe.request for probe in batch], length, _AFTER_THE_END)
        for probe, (path, beyond) in zip(batch, paths, strict=True):
            exchanges.append(Exchange(id=probe.name, request=probe.request, reply=Reply(token_ids=path)))
            after_ends.append(scorer.card.vocabulary.decode(beyond, keep_special=False))
    return exchanges, after_ends


def _batch_of(request: Request) -> tuple[int, int]:
    """A long prompt would make every other in its batch as long."""
    return request.settings.max_tokens or PATH_TOKENS, len(request.text) // _CHARACTERS_IN_A_BATCH


def _further_paths(scorer: LocalScorer, probes: Sequence[Probe], listener: Listener) -> list[RecordedPath]:
    exchanges, after_ends = _generated(scorer, probes, listener, "Generating paths for the further checks")
    listener.stage("Replaying those paths")
    rows = zip(probes, scorer.score(exchanges), after_ends, strict=True)
    return [_path(scorer.card, probe, scores, after_end, {}) for probe, scores, after_end in rows if scores]


def _noise_of_the_date(scorer: LocalScorer, exchanges: list[Exchange]) -> float:
    """An engine puts its own day into a template that asks for one, which shifts the logits as rounding does."""
    if not (scorer.card.template and scorer.card.template.is_dated):
        return 0.0
    chats = [exchange for exchange in exchanges if exchange.request.messages]
    then, now = scorer.score_under(chats, [NO_FAULT, edited_prompt(OwnTemplate(day=_ANOTHER_DAY))])
    return noise_between([scorer.noise_rows(scores) for scores in then if scores], [scores for scores in now if scores])


def _likeliest_causes(card: ModelCard) -> list[tuple[RecordedCause, Hypothesis]]:
    return [
        (RecordedCause(name=f"{c.id} {c.params['value']}", id=c.id, summary=c.summary, params=c.params), c.change)
        for c in for_a_baseline(card)
    ]


def _hundredths(logits: Floats) -> Any:
    return np.rint(logits / LOGIT_UNIT).astype(int).tolist()


def _path(
    card: ModelCard, probe: Probe, scores: Scores, after_end: str, others: dict[str, Scores | None]
) -> RecordedPath:
    request, output = probe.request, scores.output
    # The decoder and the replay may part at a near tie; the path is what both agree on.
    forks = np.flatnonzero(scores.top_ids[:-1, 0] != scores.tokens[:-1])
    ends = [row for row, token in enumerate(output) if token in card.end_tokens]
    rows = slice(min([*forks, *ends, len(output)]) + 1)
    prompt = card.as_raw_prompt(request.messages) if request.messages else request.prompt or ""
    top_ids, top_logits = scores.top_ids[rows, :STORED_TOP], scores.top_logits[rows, :STORED_TOP]
    shifted = {name: other.logits_of(scores.top_ids[:, :_SHIFTED_TOP]) for name, other in others.items() if other}
    return RecordedPath(
        name=probe.name,
        messages=request.messages,
        prompt=prompt,
        prompt_ids=list(scores.prompt),
        top_ids=top_ids.tolist(),
        top_logits=_hundredths(top_logits),
        log_total=_hundredths(scores.log_total[rows]),
        end_logit=_hundredths(scores.end_logit[rows]),
        resumable=[
            row
            for row in range(len(top_ids))
            if row == 0
            or card.encode_raw(prompt + card.vocabulary.decode(output[:row])) == [*scores.prompt, *output[:row]]
        ],
        after_end=after_end,
        shifts={name: _hundredths(logits[rows] - top_logits[:, :_SHIFTED_TOP]) for name, logits in shifted.items()},
    )
