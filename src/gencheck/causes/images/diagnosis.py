"""The search on replies to prompts with images, on top of the causes that the others showed."""

from collections.abc import Sequence

from gencheck.causes.findings import finding_of
from gencheck.causes.fitting import Suspect
from gencheck.causes.images import limit
from gencheck.causes.images.table import FAMILIES
from gencheck.causes.search import Search
from gencheck.records.events import Listener
from gencheck.records.precision import Precision
from gencheck.scorers.observations import ImageDiagnosis, Observations, distinct

_SIMULATED_ON = 3


def diagnose_images(
    text: Observations, certain: Sequence[Suspect], promised: Precision | None, deadline: float, listener: Listener
) -> ImageDiagnosis:
    """`text` is calibrated on the prompts without images. Their limit needs no replay, so it is tried first."""
    listener.stage("Replaying the replies to images through the reference")
    inputs = limit.first_limit(text, promised)
    replies, level = distinct(inputs.main_replies), inputs.budget.level("images", tests=2)
    families = () if text.calibration.is_too_noisy else FAMILIES
    first = [family for family in families if not family.wave]
    search = Search(inputs, replies, first, level, deadline, listener, found=list(certain)).run()
    if families and (trials := search.trials()).is_over:
        inputs = limit.full_limit(inputs, promised, trials.replies[:_SIMULATED_ON])
        search = Search(inputs, replies, families, level, deadline, listener, found=list(search.guessed)).run()
    # A cause was only a likeness if a later one has set every reply aside.
    standing = [each for each in search.found if search.trials(without=[each]).replies]
    findings = [finding_of(search, each) for each in standing if not each.cause.is_unconfirmed]
    for finding in (finding for finding in findings if finding.severity == "error"):
        listener.found(finding)
    doubts = [(min(each.cause.excludes), each.cause.summary) for each in search.found if each.cause.is_unconfirmed]
    trials = search.trials()
    inputs = search.explained
    if families and trials.off and not search.left_over:
        inputs = limit.allowing_for_a_coarse_tower(inputs, trials.off)
    return ImageDiagnosis(
        inputs.calibration, tuple(findings), tuple(doubts), bool(search.untried), tuple(search.guessed)
    )
