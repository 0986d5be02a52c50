"""The script adapters, against stand-in scripts with a small mock of a server behind them."""

import json
import re
import shlex
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from gencheck.engines.base import EngineOptions
from gencheck.engines.scripts import script
from gencheck.engines.scripts.table import SCRIPTS
from gencheck.records.errors import EngineDidNotStart, EngineLost, GencheckError
from gencheck.records.request import Request
from gencheck.records.secrets import without_keys
from tests.engines.contract import COUNTING, QUESTION, check_contract

PYTHON = f"{shlex.quote(sys.executable)} -S"
OWN, HABANA, TRTLLM = (
    f"{PYTHON} {shlex.quote(str(Path(__file__).parent / 'scripts' / name))}"
    for name in ("generate.py", "run_generation.py", "run.py")
)
SETTINGS = "--max_tokens {max_tokens} --temperature {temperature} --top_k={top_k}"
AWKWARD = 'He said "it\'s $HOME; `id` {seed}"\n\\ ünï 日本\n'


def answer(body):
    text = {COUNTING: " seven, eight, nine, ten, eleven,", QUESTION: "Apple."}.get(body["prompt"])
    tokens = re.findall(r"\s*\w+|\W", text or f' "{len(body["prompt"])}"\nlong')
    tokens += [" on"] * 1000 if body.get("ignore_eos") else []
    kept = tokens[: body.get("max_tokens", 16)]
    choice = {"text": "".join(kept), "finish_reason": "stop" if kept == tokens else "length"}
    return {"choices": [choice], "usage": {"completion_tokens": len(kept)}}


def expected(prompt):
    return answer({"prompt": prompt})["choices"][0]["text"]


@pytest.fixture
def behind(monkeypatch, tmp_path):
    """The bodies that reached the server, and the arguments of each launch."""
    bodies, log = [], tmp_path / "launches.jsonl"

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer(bodies[-1])).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("STAND_IN_URL", f"http://127.0.0.1:{server.server_port}/v1/completions")
        monkeypatch.setenv("STAND_IN_LOG", str(log))
        yield SimpleNamespace(bodies=bodies, launches=lambda: list(map(json.loads, log.read_text().splitlines())))
        server.shutdown()


def opened(kind, command, **options):
    return SCRIPTS[kind](command, EngineOptions(**{"model": "some/model", **options}))


def inline(code, arguments="", **options):
    return opened("cmd", f"{PYTHON} -c {shlex.quote('import sys; ' + code)} {arguments}", **options)


def texts(engine, *requests):
    return [reply.text for reply in engine.generate_each(requests)]


@pytest.mark.parametrize(
    ("kind", "command", "release"),
    [
        ("cmd", f"{OWN} {SETTINGS}", "new"),
        ("cmd", f"{OWN} {SETTINGS} --style echo {{prompt}}", "new"),
        ("cmd", f"{OWN} {SETTINGS} --style dict --file {{prompt_file}}", "new"),
        ("habana", HABANA, "new"),
        ("habana", HABANA, "old"),
        ("trtllm-run", TRTLLM, "new"),
        ("trtllm-run", TRTLLM, "old"),
        ("cmd", f"{OWN} {SETTINGS} --style jsonl {{prompts}}", "new"),
    ],
    ids=["stdin", "echo", "dict", "habana", "habana-old", "trtllm", "trtllm-old", "many"],
)
def test_contract(behind, monkeypatch, kind, command, release):
    monkeypatch.setenv("STAND_IN_FORMAT", release)
    check_contract(opened(kind, command))


@pytest.mark.parametrize("command", [f"{OWN} -- {{prompt}}", f"{OWN} --file {{prompt_file}}", OWN, HABANA, TRTLLM])
def test_a_prompt_arrives_whole(behind, command):
    prompts = [AWKWARD, "--help"]
    assert texts(opened("cmd", command), *map(Request.raw, prompts)) == list(map(expected, prompts))
    assert [body["prompt"] for body in behind.bodies] == prompts


def test_placeholders_get_neutral_values_and_other_braces_stay():
    engine = inline("print(*sys.argv[1:])", "{top_p} {top_k} {seed} {max_tokens} {model} {other} '{\"a\":{min_p}}'")
    reply = engine.generate(Request.raw("Hi", seed=7))
    assert reply.text == '1.0 0 7 256 some/model {other} {"a":0.0}'
    assert reply.max_tokens_used == 256
    assert set(engine.info.offers["native"]) == {"prompt", "max_tokens", "top_k", "top_p", "min_p", "seed"}


def test_a_reply_is_not_taken_for_an_echo_or_a_record_once_the_script_is_known():
    engine = inline("print(sys.stdin.read()[::-1])")
    replies = ["first\n\n", "abba", '{"answer": 4}', ""]
    assert texts(engine, *(Request.raw(reply[::-1]) for reply in replies)) == replies


def test_requests_that_differ_only_in_their_limit_share_a_launch(behind):
    short, long = (Request.raw(COUNTING, temperature=0, max_tokens=limit, seed=limit) for limit in (2, 4))
    sampled = Request.raw(COUNTING, temperature=0.7, max_tokens=3, seed=5)
    replies = list(opened("trtllm-run", TRTLLM).generate_each([short, sampled, long]))
    assert [(reply.text, reply.max_tokens_used) for reply in replies] == [
        (" seven, eight,", 4),
        (" seven, eight", None),
        (" seven, eight,", None),
    ]
    assert len(behind.launches()) == 2
    assert [behind.bodies[-1][name] for name in ("temperature", "top_k", "top_p", "seed")] == [0.7, 0, 1.0, 5]


@pytest.mark.parametrize("command", [HABANA, TRTLLM, f"{OWN} --style dict {{prompts}}"])
def test_all_prompts_go_in_one_launch(behind, command):
    prompts = ["x" * length for length in range(1, 13)]
    assert texts(opened("cmd", command), *map(Request.raw, prompts)) == list(map(expected, prompts))
    assert len(behind.launches()) == 1


def test_habana_stops_unless_the_command_says_otherwise(behind):
    request = Request.raw(QUESTION, max_tokens=4, temperature=0)
    assert texts(opened("habana", f"{HABANA} --do_sample --batch_size 3"), request) == ["Apple."]
    assert [body["temperature"] for body in behind.bodies] == [0] * 3
    engine = opened("habana", f"{HABANA} --ignore_eos")
    assert texts(engine, request, request.but(ignore_eos=False)) == ["Apple. on on", "Apple."]
    assert not engine.info.can("temperature")


def test_habana_does_not_pass_a_cut_prompt_off_as_the_reply(behind):
    cut, whole = opened("habana", f"{HABANA} --max_input_tokens 2").generate_together(
        [Request.raw("one two three"), Request.raw("one two")]
    )
    assert cut.refused
    assert "--max_input_tokens" in cut.error
    assert whole.text == expected("one two")


def test_run_py_gets_the_prompt_uncut_and_untemplated_and_the_missed_end_id(behind, monkeypatch):
    monkeypatch.setenv("STAND_IN_TEMPLATE", "User: {input_text}")
    opened("trtllm-run", TRTLLM).generate(Request.raw("word " * 1000, stop_token_ids=[7, 2]))
    assert (behind.bodies[0]["prompt"], behind.bodies[0]["stop_token_ids"]) == ("word " * 1000, [7])


def test_run_py_keeps_to_the_built_batch_size_and_repeats_its_stop_words(behind, tmp_path):
    (tmp_path / "config.json").write_text('{"build_config": {"max_batch_size": 2, "max_seq_len": 512}}')
    engine = opened("trtllm-run", f"{TRTLLM} --stop_words ' eight' --engine_dir={tmp_path}")
    assert texts(engine, *[Request.raw(COUNTING)] * 3) == [" seven,"] * 3
    assert (len(behind.launches()), engine.info.context_limit) == (2, 512)


def test_an_old_run_py_offers_no_settings_and_shows_its_padding(behind, monkeypatch):
    monkeypatch.setenv("STAND_IN_FORMAT", "old")
    engine = opened("trtllm-run", TRTLLM)
    assert engine.info.offers == {"native": ["prompt", "max_tokens"]}
    assert texts(engine, Request.raw(QUESTION, max_tokens=4, temperature=0)) == ["Apple.</s></s></s>"]


def test_a_failure_is_fatal_only_on_the_first_launch():
    engine = inline("sys.exit('OSError: no card' if sys.stdin.read() == 'bad' else 0)", "--api-key hunter2hunter2")
    with pytest.raises(EngineDidNotStart, match=r"status 1 \(OSError: no card\)") as raised:
        engine.generate(Request.raw("bad"))
    assert "hunter2" not in f"{raised.value} {without_keys(engine.info.target)}"
    good, bad = engine.generate_each([Request.raw("good"), Request.raw("bad")])
    assert good.error is None
    assert "no card" in bad.error


@pytest.mark.parametrize("kind", SCRIPTS)
def test_a_missing_program_did_not_start(kind, tmp_path):
    with pytest.raises(EngineDidNotStart, match="cannot be started"):
        opened(kind, str(tmp_path / "absent")).generate(Request.raw("Hi"))


def test_a_time_out_ends_the_whole_tree(tmp_path):
    pid = tmp_path / "pid"
    engine = opened("cmd", f"sh -c 'sleep 60 & echo $! > \"$0\"; wait' {pid}", timeout=0.5)
    with pytest.raises(EngineLost, match=r"within 0\.5 s"):
        engine.generate(Request.raw("Hi"))
    children = [child for child in psutil.process_iter(["status"]) if child.pid == int(pid.read_text())]
    assert all(child.info["status"] == psutil.STATUS_ZOMBIE for child in children)


def test_endless_output_is_cut_off(monkeypatch):
    monkeypatch.setattr(script, "MAX_OUTPUT_BYTES", 2**20)
    with pytest.raises(EngineLost, match="printed over 1 MB"):
        inline("[print('x' * 99) for _ in iter(int, 1)]").generate(Request.raw("Hi"))


@pytest.mark.parametrize(("kind", "arguments"), [("cmd", "{prompts}"), ("habana", ""), ("trtllm-run", "")])
def test_too_few_replies_are_not_guessed_at(kind, arguments):
    with pytest.raises(EngineLost, match="for 2 prompts"):
        opened(kind, f"echo {arguments}").generate_together([Request.raw("a"), Request.raw("b")])


def test_a_prompt_that_cannot_be_an_argument_is_refused_alone():
    requests = [Request.raw("a\0b"), Request.raw("x" * 200_000), Request.chat("Hi"), Request.raw("Hi")]
    replies = inline("print('fine')", "{prompt}").generate_together(requests)
    assert [reply.refused for reply in replies] == [True, True, True, False]


@pytest.mark.parametrize(
    ("kind", "command", "complaint"),
    [
        ("cmd", "a 'b", "check its quotes"),
        ("cmd", " ", "is empty"),
        ("cmd", "a {prompt} | b", "no shell"),
        ("cmd", "a --texts={prompts}", "write it alone"),
        ("cmd", "a {model}", "give --model"),
        ("habana", "a --prompt {prompt}", "take out {prompt}"),
        ("trtllm-run", "a --output_csv=b", "take that flag out"),
    ],
)
def test_a_command_that_cannot_work_is_refused(kind, command, complaint):
    with pytest.raises(GencheckError, match=re.escape(complaint)):
        opened(kind, command, model=None)


# As optimum-habana's launcher treats its arguments.
SPAWN = """import subprocess, sys
words = [f'"{w}"' if " " in w and '"' not in (w[0], w[-1]) else w for w in sys.argv[1:]]
sys.exit(subprocess.run(" ".join(words), shell=True, executable="bash").returncode)
"""


@pytest.mark.parametrize(("kind", "command"), [("habana", HABANA), ("cmd", OWN + " -- {prompt}")])
def test_prompts_reach_a_script_whole_through_gaudi_spawn(behind, tmp_path, kind, command):
    (launcher := tmp_path / "gaudi_spawn.py").write_text(SPAWN)
    prompts = [AWKWARD, f'"a" ; touch {tmp_path}/ran\n$(touch {tmp_path}/ran) "']
    engine = SCRIPTS[kind](f"{launcher} {command}", EngineOptions(model="m"))
    list(engine.generate_each([Request.raw(prompt, temperature=0) for prompt in prompts]))
    assert ({body["prompt"] for body in behind.bodies}, (tmp_path / "ran").exists()) == (set(prompts), False)
    with pytest.raises(GencheckError, match="use one node"):
        SCRIPTS[kind](f"{launcher} --hostfile hosts {command}", EngineOptions(model="m"))
