"""Runs gencheck on one case, and gathers what the peers need while its engine is up."""

import tempfile
from pathlib import Path

import gencheck
from benchmarks.scoreboard.cases import Case
from benchmarks.scoreboard.reference_replies import ReferenceReply, reference_replies
from benchmarks.scoreboard.results import Pair, Result, tokens_of
from benchmarks.scoreboard.top_five import TopFive
from benchmarks.stopwatch import Stopwatch
from gencheck.engines.registry import open_engine
from gencheck.model.card import ModelCard, read_card
from gencheck.options import Options
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange
from gencheck.records.files import save_record
from gencheck.records.request import NEUTRAL
from gencheck.reference.options import ReferenceOptions
from gencheck.scorers.local import LocalScorer, load_reference


def collect(case: Case) -> Result:
    setup, watch = case.setup, Stopwatch()
    options, card = setup.options(), read_card(setup.model)
    with setup.start() as target, open_engine(target, Options(setup.model, **options).for_engine) as engine:
        run = gencheck.run(engine, setup.model, depth="quick", seed=case.prompt_seed, listener=watch, **options)
        if run.interrupted:
            raise RuntimeError(f"{case.name}: {run.interrupted}")
        plain = list(filter(_is_for_the_peers, run.exchanges))
        references = reference_replies(card, [exchange.request for exchange in plain])
        margins = _source_margins(card, plain) if run.weights else list(map(_margins, plain))
        pairs = [_pair(TopFive(engine, card), *each) for each in zip(plain, references, margins, strict=True)]
    return Result(run=run, pairs=pairs, replay_seconds=watch.between("Replaying", "Looking"))


def judged_again(case: Case, result: Result) -> Result:
    """The engine's replies and the times stay as they were collected."""
    with tempfile.TemporaryDirectory() as folder:
        save_record(result.run, file := Path(folder, "run.json"))
        run = gencheck.audit(file, model=case.setup.model, weights=case.setup.options().get("weights"))
    run.seconds = result.run.seconds
    return result.model_copy(update={"run": run})


def _is_for_the_peers(exchange: Exchange) -> bool:
    """Plain greedy requests that the report shows: the built-in probes, and those in which gencheck found a fault."""
    settings = exchange.request.settings.given()
    unusual = {name for name, value in settings.items() if value != NEUTRAL.get(name)}
    return bool(exchange.tokens) and exchange.greedy and unusual <= {"temperature", "max_tokens", "stream", "logprobs"}


def _margins(exchange: Exchange) -> list[float]:
    return [token.margin for token in exchange.tokens or [] if token.margin is not None]


def _source_margins(card: ModelCard, exchanges: list[Exchange]) -> list[list[float]]:
    """With --weights, the run's own margins are against the engine's file, which may be the damaged part."""
    scorer = LocalScorer(load_reference(card, ReferenceOptions(), Listener()), Listener(), own_weights=False)
    return [scores.margins[scores.usable].tolist() if scores else [] for scores in scorer.score(exchanges)]


def _pair(top_five: TopFive, exchange: Exchange, reference: ReferenceReply, margins: list[float]) -> Pair:
    return Pair(
        engine_text=exchange.reply.text,
        reference_text=top_five.card.vocabulary.decode(reference.ids, keep_special=False),
        margins=margins,
        fork_is_close=top_five.holds(exchange, reference),
        engine_tokens=tokens_of(exchange),
        engine_seconds=exchange.reply.seconds or 0,
        reference_seconds=reference.seconds,
    )
