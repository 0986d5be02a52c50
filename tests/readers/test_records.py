"""JSONL, JSON, tables, streams and printed dicts."""

import csv
import io
import json
import pprint

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gencheck.readers.base import BadLine

RECORDS = [
    {"id": "7", "prompt": "Say hi, twice", "text": ' Hi; "hi"\nünï', "finish_reason": "stop", "temperature": 0.7},
    {"id": "b", "prompt": "Count", "text": "1, 2", "finish_reason": "length", "temperature": 0.0},
]
BODY = {
    "id": "cmpl-1",
    "choices": [{"index": 0, "text": "\t\t#'", "logprobs": None, "finish_reason": "length"}],
    "usage": {"prompt_tokens": 5, "completion_tokens": 3},
}


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def table(records, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def as_record(exchange):
    request, reply = exchange.request, exchange.reply
    values = (exchange.id, request.prompt, reply.text, reply.finish_reason, request.settings.temperature)
    return dict(zip(RECORDS[0], values, strict=True))


def outline(items):
    return [item.number if isinstance(item, BadLine) else item.reply.text for item in items]


SAVED_AS = {
    "jsonl": jsonl,
    "json": json.dumps,
    "indented": lambda records: json.dumps(records, indent=2),
    "wrapped": lambda records: json.dumps({"model": "m", "results": records}, indent=2),
    "one-a-line": lambda records: "[\n" + ",\n".join(map(json.dumps, records)) + "\n]",
    "jq": lambda records: "\n".join(json.dumps(record, indent=2) for record in records),
    "csv": table,
    "tsv": lambda records: table(records, "\t"),
    "python": repr,
    "pprint": lambda records: pprint.pformat(records, width=40),
}
TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\r"))


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
@given(prompt=TEXTS, text=TEXTS)
def test_any_text_comes_back_as_it_was_saved(read, save, prompt, text):
    records = [RECORDS[0] | {"prompt": f"Q{prompt}", "text": text}, RECORDS[1]]
    assert list(map(as_record, read(save(records)))) == records


@pytest.mark.parametrize(
    "content",
    [
        jsonl(RECORDS).encode("utf-16"),
        "Replies of Monday\n" + jsonl(RECORDS),
        jsonl(RECORDS).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        jsonl([{name.upper(): value for name, value in record.items()} for record in RECORDS]),
        table(RECORDS, "\t").encode("utf-16"),
        "Replies of Monday;;\n;;\n" + table(RECORDS, ";").replace("0.7", "0,7") + ";;;;\n\n",
        "sep=;\n" + table(RECORDS, ";").replace("finish_reason", " Finish Reason"),
        table([{f"run.{name}": value for name, value in record.items()} for record in RECORDS]),
    ],
)
def test_files_from_windows_and_spreadsheets_read_like_clean_ones(read, content):
    assert list(map(as_record, read(content))) == RECORDS


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{"text": "a"}\n{"text": "b\n\n[1]\n{"other": 1}\n{"text": "c"}', ["a", 2, 4, 5, "c"]),
        ('{"text": "a\n{"text": "b"}\n', [1, "b"]),
        (b'{"text": "caf\xe9"}\n{"text": "b"}\n', [1, "b"]),
        (
            '{"text": "a"}\n' + "[" * 100_000 + '\n{"text": "b", "messages": [{"role": "user", "content": 1}]}',
            ["a", 2, 3],
        ),
        ('[\n  {\n    "text": "a" x\n  },\n  {\n    "text": "b"\n  },\n  {\n    "text": "c', [3, "b", 9]),
        ('id,text\n1,"a\nb"\n2,"c\n3,d\n4,e,f\n5,"g"\n', ["a\nb", 4, "d", 6, "g"]),
        ('id\ttext\n1\t"Hi" she said\n2\tb\n', ['"Hi" she said', "b"]),
        ("{'text': 'a}\n{'text': 'b'}\n", ["a}", "b"]),
    ],
    ids=range(8),
)
def test_a_bad_line_costs_only_itself(read, content, expected):
    assert outline(read(content)) == expected


@pytest.mark.parametrize(
    ("record", "request_fields", "reply_fields"),
    [
        (
            {"request": {"prompt": "Q", "params": {"max_new_tokens": 9, "do_sample": False}}, "response": BODY},
            {"prompt": "Q", "settings": {"max_tokens": 9, "temperature": 0}},
            {"text": "\t\t#'", "finish_reason": "length", "prompt_tokens": 5, "completion_tokens": 3},
        ),
        (
            {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]},
            {"messages": [{"role": "user", "content": "Q"}]},
            {"text": "A"},
        ),
        (
            {"content": "A", "tokens": [9, 2], "stop": True, "stop_type": "eos", "tokens_evaluated": 2}
            | {"prompt": "<s>Q", "generation_settings": {"n_predict": -1, "repeat_penalty": 1.1}},
            {"prompt": "Q", "settings": {"repetition_penalty": 1.1}},
            {"text": "A", "token_ids": [9, 2], "finish_reason": "stop", "prompt_tokens": 2},
        ),
        (
            {"message": {"role": "assistant", "content": "A"}, "done": True, "done_reason": "stop", "eval_count": 2},
            {},
            {"text": "A", "finish_reason": "stop", "completion_tokens": 2},
        ),
        (
            {"generated_text": "A", "details": {"finish_reason": "eos_token", "tokens": [{"id": 9}, {"id": 2}]}},
            {},
            {"text": "A", "finish_reason": "stop", "token_ids": [9, 2]},
        ),
        ({"text_input": "Q?", "text_output": "<s> Q ? A"}, {"prompt": "Q?"}, {"text": " A"}),
        (
            {"prompt_token_ids": [1], "outputs": [{"text": "A", "token_ids": [9], "stop_reason": 2}]},
            {"prompt_ids": [1]},
            {"text": "A", "token_ids": [9]},
        ),
        ({"output": [{"type": "message", "content": [{"type": "output_text", "text": "A"}]}]}, {}, {"text": "A"}),
        ({"question": "Q", "choices": ["x", "y"], "answer": "x", "prediction": 4}, {"prompt": "Q"}, {"text": "4"}),
    ],
    ids=["nested", "chat", "llama-server", "ollama", "tgi", "triton", "vllm", "responses", "quiz"],
)
def test_each_engine_has_its_own_names(read, record, request_fields, reply_fields):
    (exchange,) = read(json.dumps(record))
    assert exchange.request.model_dump(exclude_defaults=True) == request_fields
    assert exchange.reply.model_dump(exclude_defaults=True) == reply_fields


def test_each_sample_is_an_exchange(read):
    items = read(jsonl([BODY | {"choices": [{"text": "a"}, {"index": 1, "text": "b"}]}, {"outputs": ["c", "d"]}]))
    assert [(item.id, item.reply.text) for item in items] == [("cmpl-1", "a"), ("cmpl-1#2", "b"), ("", "c"), ("", "d")]
    assert items[0].reply.completion_tokens is None


def test_batch_files(read):
    asked, answered, refused, failed = read(
        jsonl(
            [
                {"custom_id": "a", "body": {"messages": [{"role": "user", "content": "Q"}], "top_p": 0.9}},
                {"id": "x", "custom_id": "a", "response": {"status_code": 200, "body": BODY}, "error": None},
                {"custom_id": "b", "response": {"status_code": 400, "body": {"error": {"message": "Too long."}}}},
                {"custom_id": "c", "response": None, "error": {"message": "Expired"}},
            ]
        )
    )
    assert (asked.id, asked.probe, asked.request.text, asked.request.settings.top_p) == ("a", "request-only", "Q", 0.9)
    assert (answered.id, answered.probe, answered.reply.text) == ("a", "", "\t\t#'")
    assert (refused.reply.error, failed.reply.error) == ("HTTP 400: Too long", "Expired")


@pytest.mark.parametrize(("suffix", "save"), [("json", json.dumps), ("jsonl", jsonl), ("csv", table)])
def test_a_code_fence_around_a_named_file(read, suffix, save):
    assert list(map(as_record, read(f"```{suffix}\n{save(RECORDS)}\n```\n", f"saved.{suffix}"))) == RECORDS


def test_a_row_of_totals_is_no_empty_reply(read):
    assert outline(read("id,prompt,text,max_tokens\n1,Q,,2 048\nTotal,,,2 048\n")) == ["", 3]


def test_token_ids_in_other_spellings(read):
    items = read(jsonl([{"text": "92", "token_ids": [9.0, "2"]}, {"text": "92", "tokens": ["9", "2"]}]))
    assert [item.reply.token_ids for item in items] == [[9, 2], None]


def test_lists_in_cells(read):
    (exchange,) = read(table([{"messages": [{"role": "user", "content": "Q"}], "output": "A", "token_ids": "9 2"}]))
    assert (exchange.request.text, exchange.reply.token_ids) == ("Q", [9, 2])


@pytest.mark.parametrize(
    "content",
    [
        'data: {"choices":[{"delta":{"content":"a"}}]}\n\n: ping\ndata: {"choices":[{"delta":{"content":"b"},'
        '"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n',
        jsonl([*({"response": piece, "done": False} for piece in "ab"), {"done": True, "done_reason": "stop"}]),
        'data: {"content":"a","stop":false}\n\ndata: {"content":"b","stop":true,"stop_type":"eos"}\n',
    ],
)
def test_a_saved_stream_is_one_reply(read, content):
    assert [(item.reply.text, item.reply.finish_reason) for item in read(content * 2)] == [("ab", "stop")] * 2


@pytest.mark.parametrize(
    "printed",
    [
        repr(BODY),
        repr(BODY).replace("None", "{'token_logprobs': [np.float32(-0.5), -inf], 'tokens': ['a', 'b']}"),
        json.dumps(BODY, indent=2),
        """Completion(id='cmpl-1', choices=[CompletionChoice(finish_reason='length', text="\\t\\t#'")])""",
    ],
)
def test_a_printed_reply_among_log_lines(read, printed):
    log = "llama_model_loader: it's loaded, with 3 tensors\nModel metadata: {'general.name': 'LLaMA'}\n"
    (exchange,) = read(f"{log * 2000}{printed}\nllama_print_timings: total time = 5 ms\n")
    assert (exchange.id, exchange.reply.text, exchange.reply.finish_reason) == ("cmpl-1", "\t\t#'", "length")


def test_a_printed_value_is_never_run(read, tmp_path):
    trap = f"{{'text': __import__('pathlib').Path({str(tmp_path / 'made')!r}).touch()}}\n{{'text': 'a'}}"
    assert outline(read(trap)) == [1, "a"]
    assert not (tmp_path / "made").exists()


NAMES = st.sampled_from(["text", "choices", "prompt", "messages", "role", "type", "resps", "tokens", "error", "stop"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=4),
    max_leaves=8,
)


@given(st.lists(st.dictionaries(NAMES, VALUES, max_size=4), min_size=5, max_size=10))
def test_records_of_any_shape_leave_their_neighbours_alone(read, records):
    found = outline(read(jsonl([{"text": "first"}, *records, {"text": "last"}])))
    assert (found[0], found[-1]) == ("first", "last")


def test_a_list_of_templates_is_no_chat(read):
    (exchange,) = read(json.dumps({"prompts": [{"raw": "Q: {{question}}"}], "results": [{"output": "Yes."}]}))
    assert (exchange.reply.text, exchange.request.has_prompt) == ("Yes.", False)


def test_numbered_fields_are_several_replies(read):
    items = read("Prompt,Response 1,Response 2\nName a tree.,Oak.,Elm.\n")
    assert [(item.request.prompt, item.reply.text) for item in items] == [
        ("Name a tree.", "Oak."),
        ("Name a tree.", "Elm."),
    ]
