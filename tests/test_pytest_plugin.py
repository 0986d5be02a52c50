import pytest

from tests.playback import RECORDED

pytest_plugins = ["pytester"]


def test_the_pytest_fixture_fails_with_the_report(pytester):
    pytester.makepyfile("""
        import pytest, sys

        def test_it_costs_nothing_until_used():
            assert "gencheck.api" not in sys.modules

        @pytest.mark.parametrize("text", ["Hello.", "#" * 200])
        def test_reply(gencheck, text):
            gencheck.check("Say hello.", text)
    """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*FAIL  The reply repeats '#' 200 times.*"])


def test_ctrl_c_during_a_run_stops_pytest(pytester):
    pytester.makepyfile(f"""
        def interrupted(prompt):
            raise KeyboardInterrupt

        def test_first(gencheck):
            gencheck.run(interrupted, baseline={str(RECORDED)!r})

        def test_second():
            pass
    """)
    assert pytester.runpytest_subprocess().ret == pytest.ExitCode.INTERRUPTED
