"""Every file that a command can write, and whether they all tell the same."""

from xml.etree import ElementTree

import gencheck
from gencheck.records.run import EXIT_STATUS
from gencheck.reports.formats import FORMATS


def squeezed(text):
    return " ".join(text.split())


class ReportFiles:
    def __init__(self, folder):
        self.paths = {name: folder / f"report.{name}" for name in FORMATS}
        self.flags = [word for name, path in self.paths.items() for word in (f"--{name}", path)]

    @property
    def run(self):
        return gencheck.load_run(self.paths["out"])

    @property
    def text(self):
        return "\n".join(path.read_text() for path in self.paths.values())

    def assert_agree(self, status, out):
        """The headline, the coverage, the table of checks, JUnit and the exit status."""
        run, suite = self.run, ElementTree.parse(self.paths["junit"]).getroot()[0]
        outcomes, word = {check.outcome for check in run.checks}, run.verdict.upper()
        assert status == EXIT_STATUS[run.verdict]
        assert ("fail" in outcomes) == (run.verdict == "fail") == (suite.get("failures") != "0")
        assert (suite.get("errors") != "0") == (run.verdict == "inconclusive")
        assert run.verdict == "fail" or ("inconclusive" in outcomes) == (run.verdict == "inconclusive")
        assert run.coverage.asked == run.coverage.judged + sum(run.coverage.not_judged.values())
        judged = f"Judged {run.coverage.judged:,} of {run.coverage.asked:,} "
        openings = {
            "terminal": squeezed(out.partition("\n\n")[0]),
            "markdown": "".join(self.paths["markdown"].read_text().splitlines()[:3]),
            "html": self.paths["html"].read_text().partition("<h1>")[2].partition("</p>")[0],
            "junit": " ".join(each.get("value") for each in suite[0]).replace(run.verdict, word),
        }
        assert {name for name, text in openings.items() if word not in text or judged not in text} == set()
