"""The searches of the matrix and of bisection, on outcomes that are given."""

from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gencheck.options import Options
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.run import Run, Trial
from gencheck.reports import junit, markdown
from gencheck.sweep import bisection, matrix
from gencheck.sweep.specification import Specification
from gencheck.sweep.trying import Attempt


def outcome_of(rule, flags, values):
    """A rule gives a finding id or True for a failure, "crash", or nothing."""
    said = rule(flags)
    outcome = "did-not-start" if said == "crash" else "fail" if said else "pass"
    findings = [said if isinstance(said, str) else "unexplained"] * (outcome == "fail")
    return Attempt(trial=Trial(values=values, outcome=outcome, findings=findings, note="it broke"), run=Run())


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("matrix") / "matrix.toml")

    def run(rule, axes="abcd", **keys):
        def attempt(target, options, values, listener, other):
            return outcome_of(rule, set(options.launch.replace("--", "").split()), values)

        axes = {name: ["", f"--{name}"] for name in axes}
        specification = Specification(**{"baseline": "b.json", "launch": "x {flags}", **keys}, axes=axes)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(matrix, "attempt", attempt)
            return matrix.run_matrix(specification, path, Options(), Listener())

    return run


def bisected(rule, versions="abcdefgh"):
    def attempt(target, options, values, listener, follow, other):
        return outcome_of(rule, values["version"], values)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bisection, "attempt", attempt)
        return bisection.run_bisection(versions, None, None, None, Options("m", launch="x {version}"), Listener())


@given(st.permutations("abcdef"), st.integers(1, 2), st.booleans())
def test_any_pair_is_found_though_another_flag_keeps_the_engine_from_starting(swept, names, size, crashes):
    bad, crashing = set(names[:size]), names[-1]
    run = swept(lambda flags: "crash" if crashes and crashing in flags else bad <= flags, "abcdef")
    assert (run.verdict, run.culprit) == ("fail", [f"--{name}" for name in sorted(bad)])


@pytest.mark.parametrize(
    ("rule", "verdict", "culprit", "said"),
    [
        (lambda f: "eos-ignored" if "a" in f else "b" in f, "fail", ["--b"], "also wrong with --a (eos-ignored)"),
        (lambda f: "a" in f and ("b" in f or "crash"), "fail", ["--a", "--b"], "could not be tried without --b"),
        (lambda f: not {"a", "b"} <= f, "fail", ["", ""], "with the defaults, unless --a and --b is set"),
        (lambda f: "a" in f or "eos-ignored", "fail", [], "no flag here is the only cause"),
        (lambda f: "a" not in f and "crash", "inconclusive", [], "The defaults did not start"),
        (lambda f: "a" in f and "crash", "pass", [], "2 of 4 combinations pass; 2 did not start"),
    ],
)
def test_what_a_matrix_says(swept, rule, verdict, culprit, said):
    run = swept(rule, "ab")
    assert (run.verdict, run.culprit) == (verdict, culprit)
    assert said in run.reason


def test_a_failure_that_does_not_come_again_is_no_verdict(swept):
    runs = count()
    assert swept(lambda flags: next(runs) == 2).verdict == "inconclusive"


def test_several_files_share_a_baseline_and_are_told_apart(swept):
    run = swept(
        lambda flags: "y.gguf" in flags, "a", launch="x {model} {flags}", models=[{"file": f"{n}.gguf"} for n in "xy"]
    )
    assert run.reason.startswith("y.gguf: Every combination fails")
    assert "| y.gguf | --a | fail unexplained |" in markdown.render(run)
    assert 'name="x.gguf, the defaults"' in junit.render(run)


def test_reports_say_why_a_combination_has_no_result(swept):
    assert "- --a: it broke" in markdown.render(swept(lambda flags: "a" in flags and "crash", "a"))


@pytest.mark.parametrize(
    ("names", "rule", "left"),
    [
        ("ab", ["--a", ""], ["--b", "--a --b"]),
        ("abc", ["--a", ""], ["--c", "--b", "--b --c", "--a --b --c"]),
        ("ab", {"a": "--a", "b": ""}, ["--b", "--a --b"]),
    ],
)
def test_an_excluded_value_that_several_axes_have_stands_for_any_of_them(swept, names, rule, left):
    trials = swept(lambda _: None, names, exclude=[rule]).trials
    assert [trial.label for trial in trials] == ["the defaults", *left]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"axes": {"a": ["", "-a"]}, "exclude": [["-b"]]}, "names '-b', which no such axis has"),
        ({"axes": {"a": ["", "-a"], "b": ["", "-b"]}, "exclude": [{"a": "-b"}]}, "names '-b', which no such axis has"),
        ({"axes": {name: ["", name] for name in "abcdefgh"}, "exclude": [[""] * 8]}, "too many axes share"),
        ({"axes": {"a": ["", "-a"], "only": ["stops"]}}, "move it above"),
    ],
)
def test_a_mistaken_matrix_is_refused(keys, said):
    with pytest.raises(ValueError, match=said):
        Specification(model="m", launch="x {flags}", **keys)


def test_an_axis_may_be_named_only():
    assert len(Specification(model="m", launch="x {flags}", axes={"only": ["", "--cpu-only"]}).combinations()) == 2


def test_an_exclusion_does_not_blow_a_covering_array_up():
    axes = {name: [f"{name}{value}" for value in range(3)] for name in "abcdefghijkl"}
    assert len(Specification(model="m", launch="x {flags}", axes=axes, exclude=[["a1", "b1"]]).combinations()) < 30


def test_an_error_keeps_what_the_matrix_had_tried(swept):
    def rule(flags):
        if "a" in flags:
            raise GencheckError("No.")

    with pytest.raises(GencheckError) as raised:
        swept(rule, "a", seed=1)
    assert [trial.outcome for trial in raised.value.run.trials] == ["pass"]


@given(st.integers(1, 7), st.sets(st.integers(1, 6)))
def test_bisection_names_the_first_bad_version_that_starts(first_bad, crashing):
    versions = "abcdefgh"
    run = bisected(lambda v: "crash" if versions.index(v) in crashing else versions.index(v) >= first_bad)
    assert run.culprit == [versions[min(set(range(first_bad, 8)) - crashing)]]


@pytest.mark.parametrize(("first_bad", "flaky", "culprit"), [("g", "d", ["g"]), ("z", "h", [])])
def test_one_flake_accuses_no_version(first_bad, flaky, culprit):
    flakes = count()
    run = bisected(lambda version: version >= first_bad or (version == flaky and next(flakes) == 0))
    assert (run.culprit, run.verdict) == (culprit, "fail" if culprit else "inconclusive")


@pytest.mark.parametrize(
    ("rule", "culprit", "said"),
    [
        (lambda v: "eos-ignored" if v == "a" else v >= "f", ["f"], "e is good"),
        (lambda v: "eos-ignored" if "b" <= v < "f" else v >= "f", ["b"], "follow that one with --finding unexplained"),
        (lambda v: "crash" if v < "c" else True, [], "no good version to start from: c is the oldest"),
    ],
)
def test_what_a_bisection_says(rule, culprit, said):
    run = bisected(rule)
    assert run.culprit == culprit
    assert said in run.reason
