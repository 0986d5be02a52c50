import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gencheck.readers.curl import curl_commands
from gencheck.readers.prompts import read_prompts
from gencheck.records.errors import GencheckError
from tests.chat.bodies import BODIES, PATHS, RESULT, SCHEMA

CHAT = json.dumps(BODIES["chat"], ensure_ascii=False)
URL = "http://localhost:8000/v1/chat/completions"


@pytest.mark.parametrize("as_curl", [False, True])
@pytest.mark.parametrize("api", BODIES)
def test_each_api_reads_as_the_same_request_and_keeps_its_body(write, api, as_curl):
    text = json.dumps(BODIES[api], indent=2)
    (request,) = read_prompts(write(f"curl localhost:1{PATHS[api]} -d {shlex.quote(text)}" if as_curl else text))
    assert (request.original.api, request.original.body, request.original.unknown_fields) == (api, BODIES[api], [])
    assert [turn.role for turn in request.messages] == ["system", "user", "assistant", "tool", "assistant", "user"]
    assert (request.messages[2].tool_calls[0].values, request.messages[3].content) == ({"city": "Tromsø"}, RESULT)
    assert request.functions["get_weather"]["parameters"] == SCHEMA
    assert (request.settings.max_tokens, request.settings.greedy) == (32, True)


@pytest.mark.parametrize(
    "command",
    [
        f"$ curl -sS {URL} \\\r\n  -H 'Content-Type: application/json' \\\r\n  -d {shlex.quote(CHAT)} | jq .\r\n",
        f"```sh\ncurl --json {shlex.quote(CHAT)} '{URL}'\n```\n",
        f"curl -X POST {URL} --data-raw {json.dumps(CHAT, ensure_ascii=False)}",
        f"curl {URL} -d @- <<'EOF'\n{CHAT}\nEOF\n",
        f"curl '{URL}' --data-raw $'" + CHAT.replace("\\", "\\\\").replace("'", "\\'") + "'",
    ],
    ids=["lines", "fenced", "double quotes", "here document", "from a browser"],
)
def test_curl_as_people_paste_it(write, command):
    assert read_prompts(write(command))[0].original.body == BODIES["chat"]


def test_nothing_in_a_curl_command_is_run(write, tmp_path):
    words = f"$(touch {tmp_path}/made) `touch {tmp_path}/made`"
    (request,) = read_prompts(
        write(f'curl localhost:1/v1/completions -d "{{\\"prompt\\": \\"{words}\\"}}"; touch {tmp_path}/made')
    )
    assert (request.prompt, (tmp_path / "made").exists()) == (words, False)


@pytest.mark.parametrize(
    ("rest", "complaint"),
    [("-d @body.json", "from a file"), ("-d '{\"a", "not closed"), ("", "one JSON body"), ("-d '{\"a'", "valid JSON")],
)
def test_a_bad_curl_command_is_explained(write, rest, complaint):
    with pytest.raises(GencheckError, match=f"line 1 .*{complaint}"):
        read_prompts(write(f"curl {URL} {rest}"))


@given(st.text(min_size=1).filter(lambda text: not text.startswith("@")))
def test_any_quoted_body_reads_back(body):
    ((_, command),) = curl_commands(f"curl {URL} --data {shlex.quote(body)}")
    assert command.body == body


any_json = st.recursive(st.none() | st.integers() | st.text(max_size=3), lambda inner: st.lists(inner, max_size=2))


def _replaced(value, random, other):
    if isinstance(value, dict | list) and value and random.random() < 0.8:
        key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value = value.copy()
        value[key] = _replaced(value[key], random, other)
        return value
    return other


@given(st.sampled_from(list(BODIES)), st.randoms(), any_json | st.just({}))
def test_a_damaged_body_is_read_or_refused_in_a_sentence(tmp_path_factory, api, random, other):
    (path := tmp_path_factory.mktemp("body") / "body.json").write_text(
        json.dumps(_replaced(BODIES[api], random, other))
    )
    try:
        assert all(request.has_prompt for request in read_prompts(str(path)))
    except GencheckError as error:
        assert "line 1" in str(error)
