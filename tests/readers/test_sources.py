"""Telling the formats apart, and refusing what cannot be read."""

import gzip
import io
import json
import random
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gencheck.readers.base import MAX_RECORD_CHARS, TOO_LONG, BadLine
from gencheck.readers.sources import read_saved
from gencheck.records.errors import GencheckError
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.files import save_record
from gencheck.records.request import Request
from gencheck.records.run import Run

SAMPLES = [
    json.loads(line)["text"]
    for name in ("healthy", "garbage")
    for line in (Path(__file__).parents[1] / "data" / f"{name}.jsonl").read_text(encoding="utf-8").split("\n")
    if line
]


@pytest.mark.parametrize(
    "text",
    [
        "\0" * 300,
        "A\0\x01\x02\x1b[0m\r\x7f" * 40,
        "{" * 5000,
        "[" * 100_000,
        '{"{"{"{"{"',
        '{"a": {"a": ' * 3000,
        "[1, 2, 3]",
        "[INST] Hello [/INST]",
        "text, text, text\ntext, text, text\ntext, text, text",
        "Yes, text, images and more.\nNo, sound, video and such.",
        'Like this:\n```json\n{"text": "a"}\n{"text": "b"}\n```',
        'Example:\nInput: "abc"\nOutput: "cba"',
        "\n\n\n",
        "\t" * 50,
    ],
    ids=lambda text: repr(text[:12]),
)
def test_garbage_and_prose_are_plain_text(write, text):
    saved = read_saved(write(text + "\n"))
    assert (saved.format, [item.reply.text for item in saved.items]) == ("plain text", [text])


def test_a_sample_reply_is_plain_text_unless_it_is_records_itself(read):
    for text in SAMPLES:
        try:
            assert [item.reply.text for item in read(text + "\n")] == [text.replace("\r\n", "\n")]
        except GencheckError as error:
            assert "no reply field" in str(error)
            assert text.lstrip().startswith(("{", "["))


def test_broken_utf8_in_plain_text_is_marked(read):
    assert read(b"caf\xc3 \xe6\x97")[0].reply.text == "caf\ufffd \ufffd\ufffd"


@pytest.mark.parametrize(
    ("content", "name", "complaint"),
    [
        (b"", "saved", "is empty"),
        (b"\xef\xbb\xbf", "saved", "is empty"),
        (random.Random(0).randbytes(3000), "saved", "not a text file"),
        (b"GGUF\x03\0\0\0" + b"\x14\0\0\0general.architecture\x08\0\0\0\x05\0\0\0llama", "saved", "not a text file"),
        ('{"text": "a reply"}'.encode("utf-16-le"), "saved", "not a text file in UTF-8"),
        (gzip.compress(b"a reply " * 100)[:-12], "saved", "damaged gzip"),
        ('{"prompt": "a"}\n{"prompt": "b"}\n', "saved", "no reply field"),
        ('{"said": "a"}', "saved", "only: said"),
        ("id,prompt,said\n1,a,b\n", "saved", "no reply field"),
        ("asked,said\na,b\nc,d\n", "saved", "no reply field"),
        ('{"id": 1,\n "text": "cut o', "saved", "line 2: it is not valid JSON"),
        ("{not JSON", "saved.jsonl", "line 1: it is not valid JSON"),
        ('{"a":' * 100_000, "saved.json", "nested too deeply"),
        ("[]", "saved.json", "holds no reply"),
        ("id,prompt,text\n", "saved", "holds no reply"),
        ('{"format": 99, "verdict": "pass", "findings": []}', "saved", "upgrade gencheck"),
    ],
    ids=range(16),
)
def test_a_file_with_nothing_to_judge_is_refused_at_once(write, content, name, complaint):
    with pytest.raises(GencheckError, match=complaint) as raised:
        read_saved(write(content, name))
    assert "; " in str(raised.value)
    assert "\n" not in str(raised.value)


def test_a_missing_file_and_a_folder(tmp_path):
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(GencheckError, match="check the path"):
            read_saved(str(path))


def test_the_size_limit(read):
    long = "x" * (MAX_RECORD_CHARS + 9)
    first, bad, last = read(f'{{"text": "a"}}\n{long}\n{{"text": "b"}}\n')
    assert (first.reply.text, bad, last.reply.text) == ("a", BadLine(2, TOO_LONG), "b")
    with pytest.raises(GencheckError, match="over the limit of 16 MB"):
        read(long)


def test_gzip_on_standard_input(monkeypatch):
    content = gzip.compress('{"text": "a"}\n{"text": "b"}\n'.encode("utf-16"))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert [item.reply.text for item in read_saved("-").items] == ["a", "b"]


def test_a_run_file(tmp_path):
    run = Run(exchanges=[Exchange(id="a", check="stopping", request=Request.raw("Q"), reply=Reply(text="A"))])
    save_record(run, tmp_path / "run.json")
    saved = read_saved(str(tmp_path / "run.json"))
    assert (saved.run, list(saved.items)) == (run, run.exchanges)


@pytest.mark.parametrize(("top", "row"), [("", '{"id": 1, "text": "%s"}\n'), ("id,text\n", "1,%s\n")])
def test_lines_are_read_in_constant_memory(write, top, row):
    path = write(top + row % ("word " * 1000) * 2000)
    tracemalloc.start()
    count = sum(1 for _ in read_saved(path).items)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 2000
    assert peak < 3 * 2**20


PIECES = ['{"text": ', "{'text': ", "id,text\n", "output 1: (", 'Output [Text 0]: "', "data: ", *"{}[](),\"'\n\r\0a1"]


@given(
    st.lists(st.sampled_from(PIECES), max_size=20).map("".join) | st.binary(), st.sampled_from(["", ".csv", ".json"])
)
def test_any_content_is_read_or_refused_in_a_sentence(read, content, suffix):
    try:
        assert any(isinstance(item, Exchange) for item in read(content, f"saved{suffix}"))
    except GencheckError as error:
        assert str(error).endswith(".")


def test_the_readers_import_nothing_heavy():
    code = "import sys, gencheck.readers.sources, gencheck.readers.prompts; print({'numpy', 'torch'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
