"""With the model's small files and no weights: the prompts and tokens that the engine reports, against those."""

from gencheck.causes.families.prompt import by_its_report_alone
from gencheck.causes.trials import Trials
from gencheck.checks.base import Check, Judgement, finding
from gencheck.records.exchange import RENDERED_IN_CODE
from gencheck.records.finding import Finding
from gencheck.scorers.observations import Observations
from gencheck.scorers.spots import text_spot

NAME = "prompts"


def judge(inputs: Observations) -> Judgement:
    replies = [e for e in inputs.main_replies if RENDERED_IN_CODE not in e.notes and not e.request.images]
    findings = _past_the_end(inputs)
    if cause := by_its_report_alone(Trials(inputs, replies)):
        is_about_chats = cause.id == "chat-template" and any(exchange.request.messages for exchange in replies)
        involved = [exchange for exchange in replies if exchange.request.messages or not is_about_chats]
        made = finding(cause.id, cause.summary, involved, severity=cause.severity, blame=cause.blame, **cause.params)
        made.evidence.prompts, made.evidence.notes = cause.prompts, list(cause.notes)
        findings.append(made)
    ids = sum(bool(exchange.reply.prompt_ids) for exchange in replies)
    counts = sum(bool(exchange.reply.prompt_tokens) for exchange in replies) * inputs.engine.counts_are_exact
    checked = f"the tokens of {ids} prompts" if ids else f"the lengths of {counts} prompts"
    return Judgement(checked, findings).unless_shown(ids or counts, "the engine reports neither tokens nor counts")


def _past_the_end(inputs: Observations) -> list[Finding]:
    ends = inputs.end_tokens
    written = [(exchange, exchange.reply.token_ids or []) for exchange in inputs.main_replies]
    seen = [(e, end) for e, ids in written for n, end in enumerate(ids) if end in ends and set(ids[n:]) - set(ends)]
    if not seen or not inputs.card:
        return []
    (exchange, token), involved = seen[0], list({exchange.id: exchange for exchange, _ in seen}.values())
    ids = exchange.reply.token_ids or []
    start = len(inputs.card.vocabulary.decode(ids[: ids.index(token)], keep_special=False))
    order = [token, *(other for other in ends if other != token)]
    return [
        finding(
            "eos-ignored",
            f"The model wrote its end token {ends[token]} and the engine went on generating.",
            involved,
            spot=text_spot(exchange, start, start + 1, "the end of the reply"),
            out_of=len(inputs.main_replies),
            value=token,
            token=ends[token],
            token_id=token,
            end_ids=order,
            end_tokens=[ends[other] for other in order],
        )
    ]


CHECK = Check(NAME, (), judge, depth="quick")
