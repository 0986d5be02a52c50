"""From what the relay copied to replies."""

import json

import pytest

from gencheck.watch.copies import traffic_in
from gencheck.watch.relay import Copy


def exchanges(path, body, answer, status=200):
    copy = Copy(
        path, bytearray(json.dumps(body).encode()), bytearray(json.dumps(answer).encode()), status, is_whole=True
    )
    return [seen.exchange for seen in traffic_in(copy, "http://engine", None)]


def test_each_prompt_of_a_batch_gets_its_own_reply():
    choices = [{"index": number, "text": text} for number, text in enumerate("AB")]
    made = exchanges("/v1/completions", {"prompt": ["a", "b"]}, {"choices": choices})
    assert [(each.request.prompt, each.reply.text) for each in made] == [("a", "A"), ("b", "B")]


@pytest.mark.parametrize(
    ("turn", "is_the_clients"), [({"content": "x"}, True), ({"role": "user", "content": "x"}, False)]
)
def test_a_500_for_a_malformed_request_is_not_the_engines_fault(turn, is_the_clients):
    (made,) = exchanges("/v1/chat/completions", {"messages": [turn]}, {"error": {"message": "no"}}, 500)
    assert made.reply.refused == is_the_clients


@pytest.mark.parametrize("url", ["http://bob:secret-word@127.0.0.1:1", "http://127.0.0.1:99999", "127.0.0.1:80"])
def test_an_upstream_that_is_no_base_url_is_refused(command, url):
    status, _, error = command("watch", "--upstream", url)
    assert (status, "base URL" in error, "secret-word" in error) == (2, True, False)
