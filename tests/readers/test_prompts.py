import pytest

from gencheck.readers.prompts import read_prompts
from gencheck.records.errors import GencheckError
from gencheck.records.request import Request


def test_text_lines(write):
    path = write("[INST] Hi \r\n\r\n# A heading\u2028{x}\r\n".encode("utf-16"))
    assert read_prompts(path) == [Request(prompt="[INST] Hi "), Request(prompt="# A heading\u2028{x}")]


def test_records_with_settings(write):
    path = write(
        '{"id": 1, "Prompt": "a\\nb", "max_new_tokens": 5, "stop": "\\n"}\n\n'
        '{"messages": [{"role": "user", "content": "Hi"}], "settings": {"temperature": 0.7, "n": 2}}\n'
    )
    assert read_prompts(path) == [
        Request.raw("a\nb", max_tokens=5, stop=["\n"]),
        Request.chat("Hi", temperature=0.7, n=2),
    ]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ('{"prompt": "a", "temprature": 1}', "'temprature' is not a setting, but temperature is"),
        ('{"prompt": "a", "settings": {"beams": 2}}', "'beams' is not a setting"),
        ('{"prompt": "a", "top_p": 2}', "top_p: input should be less than"),
        ('{"prompt": "a", "temperature": NaN}', "temperature"),
        ('{"messages": ["a"]}', "a role and a content"),
        ('{"seed": 1}', "either a prompt or messages"),
        ('{"prompt": "a', "not valid JSON"),
        ("[1]", "one JSON object"),
        ('{"messages": [{"role": "user", "content": "a"}], "tools": [1]}', "tool"),
        ('{"messages": [], "metadata": ' + "[" * 70 + "]" * 70 + "}", "limit is 64 levels"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "an image with no URL"),
    ],
)
def test_a_bad_line_is_named(write, line, complaint):
    with pytest.raises(GencheckError, match=f"line 2 of .*{complaint}"):
        read_prompts(write(f'{{"prompt": "fine"}}\n{line}\n'))


@pytest.mark.parametrize(
    ("content", "complaint"), [("\n \n", "no prompt"), ("a\n" * 10_001, "over the limit")], ids="ab"
)
def test_too_few_and_too_many(write, content, complaint):
    with pytest.raises(GencheckError, match=complaint):
        read_prompts(write(content))


def test_a_curl_command_is_not_taken_for_a_prompt(write):
    with pytest.raises(GencheckError, match="it is a curl command"):
        read_prompts(write("A prompt\ncurl http://localhost:8000/v1/chat/completions -d '{}'\n"))
    assert read_prompts(write("curl is a tool for\n")) == [Request(prompt="curl is a tool for")]


def test_text_parts_are_joined_as_servers_join_them(write):
    parts = '[{"type": "text", "text": "Paris?"}, {"type": "text", "text": "Answer"}]'
    (request,) = read_prompts(write(f'{{"messages": [{{"role": "user", "content": {parts}}}]}}'))
    assert request.messages[0].content == "Paris?\nAnswer"
