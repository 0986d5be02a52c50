"""JUnit XML: a test case for each check, trial and finding."""

from xml.etree import ElementTree

from gencheck.records.run import Run
from gencheck.reports import text as words
from gencheck.reports.terminal import finding_as_text


def render(run: Run) -> str:
    # The name, the element that marks its outcome, the message, and the details.
    cases: list[tuple[str, str | None, str, str]] = []
    # A failure shows if and only if the verdict is fail, and an error if and only if it is inconclusive.
    marks = {
        "pass": None,
        "skipped": "skipped",
        "inconclusive": "error" if run.verdict == "inconclusive" else "skipped",
    }
    failure = "failure" if run.verdict == "fail" else "skipped"
    cases += [(c.name, marks[c.outcome], c.note, "") for c in run.checks if c.status != "fail"]
    for finding in run.findings:
        name = " ".join(filter(None, (finding.params.get("miniature"), finding.id, finding.params.get("parameter"))))
        cases.append((name, failure if run.fails_on(finding) else None, finding.summary, finding_as_text(finding)))
    for trial in run.trials:
        outcome = {"pass": None, "fail": failure}.get(trial.outcome, "skipped")
        cases.append((words.trial_name(run, trial), outcome, ", ".join(trial.findings) or trial.note, trial.note))
    if run.verdict == "inconclusive" or (run.verdict == "fail" and run.trials):  # First, where CI shows it.
        details = "\n".join(filter(None, (run.reason, run.next_command and f"Next: {run.next_command}")))
        cases.insert(0, ("verdict", "failure" if run.verdict == "fail" else "error", run.reason, details))
    outcomes = [outcome for _, outcome, _, _ in cases]
    counts = {
        name: str(outcomes.count(tag))
        for name, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped"))
    }
    root = ElementTree.Element("testsuites")
    heading = {"name": f"gencheck {run.command}", "tests": str(len(cases)), "time": str(run.seconds.get("total", 0))}
    suite = ElementTree.SubElement(root, "testsuite", heading | counts)
    properties = ElementTree.SubElement(suite, "properties")
    opening = [("verdict", run.verdict), ("headline", words.headline(run)), ("coverage", words.coverage_line(run))]
    opening += [(name, text) for name, text in (("command", run.command_line), ("launch", run.launch)) if text]
    for name, value in (*opening, *(("not checked", line) for line in run.not_checked)):
        ElementTree.SubElement(properties, "property", name=name, value=words.one_line(value))
    for name, outcome, message, details in cases:
        case = ElementTree.SubElement(suite, "testcase", classname=f"gencheck.{run.command}", name=words.one_line(name))
        child = ElementTree.SubElement(
            case, outcome or "system-out", {"message": words.one_line(message)} if outcome else {}
        )
        child.text = words.safe(details or message)
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"
