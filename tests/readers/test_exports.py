"""What harnesses, tracers, data frames and other APIs save, and which field is taken as the reply."""

import json

import pyarrow
import pyarrow.parquet
import pytest

import gencheck
from gencheck.readers.base import BadLine
from gencheck.records.errors import GencheckError
from tests.readers.test_records import jsonl, table
from tests.report_files import squeezed
from tests.tiny import problems

ASKED = [{"role": "user", "content": "Q"}]
SAID = {"role": "assistant", "content": "A"}
BODY = {"choices": [{"message": SAID, "finish_reason": "stop"}]}
CALL = 'call: f({"x": 1})'
LOOP = "The tide comes in and the tide comes in " * 30


def otlp(*spans):
    def wrapped(attributes):
        return {"spanId": "1", "attributes": [{"key": k, "value": {"stringValue": v}} for k, v in attributes.items()]}

    return {"resourceSpans": [{"scopeSpans": [{"spans": list(map(wrapped, spans))}]}]}


def parts(role, *items):
    return json.dumps([{"role": role, "parts": items}])


def observation(kind, **fields):
    return {"id": "o", "traceId": "t", "type": kind, "input": None, "output": None, **fields}


# What is saved, and the prompt and the reply of each exchange. None stands for a bad line.
EXPORTS = {
    "lm-eval": (
        {"doc_id": 1, "target": "G", "arguments": {"gen_args_0": {"arg_0": "Q", "arg_1": {}}}, "resps": [["A", "B"]]},
        [("Q", "A"), ("Q", "B")],
    ),
    "lm-eval, old": ({"arguments": [[[json.dumps(ASKED)], {"until": ["x"]}]], "resps": [["A"]]}, [("Q", "A")]),
    "lm-eval, multiple choice": ({"arguments": [["Q", " a"]], "resps": [[["-1.2", "False"]]]}, [None]),
    "mt-bench": ({"choices": [{"turns": ["A", {"content": "B"}, "$ERROR$"]}]}, [("", "A"), ("", "B"), None]),
    "arena-hard": (
        {"messages": [*ASKED, {"role": "assistant", "content": {"thought": "T", "answer": "A"}}]},
        [("Q", "reasoning: T\ncontent: A")],
    ),
    "bfcl": ({"id": "multi_turn_0", "result": [[[{"f": '{"x": 1}'}], "A"], [[]]]}, [("", CALL), ("", "A")]),
    "vllm's benchmark": ({"request_throughput": 1, "generated_texts": ["A"], "errors": [""]}, [("", "A")]),
    "opentelemetry": (
        otlp(
            {"http.method": "GET"},
            {"gen_ai.operation.name": "execute_tool"},
            {"gen_ai.operation.name": "chat"},
            {
                "gen_ai.input.messages": parts("user", {"type": "text", "content": "Q"}),
                "gen_ai.output.messages": parts("assistant", {"type": "tool_call", "name": "f", "arguments": {"x": 1}}),
            },
            {"gen_ai.prompt.0.role": "user", "gen_ai.prompt.0.content": "Q", "gen_ai.completion.0.content": "A"},
            {"llm.input_messages.0.message.content": "Q", "llm.output_messages.0.message.content": "B"},
        ),
        [None, ("Q", CALL), ("Q", "A"), ("Q", "B")],
    ),
    "opentelemetry, events": (
        {
            "context": {},
            "attributes": {"gen_ai.operation.name": "chat"},
            "events": [
                {"name": "gen_ai.user.message", "attributes": {"content": "Q"}},
                {"name": "gen_ai.choice", "attributes": {"message": json.dumps(SAID), "finish_reason": "stop"}},
            ],
        },
        [("Q", "A")],
    ),
    "langfuse": (
        {
            "input": "the app's",
            "output": "the app's",
            "observations": [
                observation("SPAN", output="no reply"),
                observation("GENERATION", input={"messages": ASKED}, output=SAID),
                observation("GENERATION", input=json.dumps(ASKED), output={"city": "Leeds"}),
                observation("GENERATION"),
            ],
        },
        [("Q", "A"), ("Q", '{"city": "Leeds"}'), None],
    ),
    "litellm": (
        [
            {"call_type": "acompletion", "status": "success", "messages": ASKED, "response": BODY},
            {"call_type": "aembedding", "response": {"data": []}},
            {"call_type": "acompletion", "proxy_server_request": {"messages": ASKED}, "response": json.dumps(BODY)},
            {"call_type": "acompletion", "messages": {}, "response": {}},
        ],
        [("Q", "A"), ("Q", "A"), None],
    ),
    "responses": (
        {
            "request": {"instructions": "S", "input": "Q"},
            "response": {
                "text": {"format": {"type": "text"}},
                "output": [
                    {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "T"}]},
                    {"type": "function_call", "name": "f", "arguments": '{"x": 1}', "call_id": "c"},
                ],
            },
        },
        [("S\nQ", f"reasoning: T\n{CALL}")],
    ),
    "anthropic": (
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "T"}, {"type": "tool_use", "name": "f", "input": {"x": 1}}],
            "stop_reason": "tool_use",
        },
        [("", f"reasoning: T\n{CALL}")],
    ),
    "anthropic's stream": (
        [
            {"type": "message_start", "message": {"content": []}},
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "A"}},
            {"type": "message_stop"},
        ],
        [("", "A")],
    ),
    "pandas, columns": ({"prompt": {"0": "Q", "1": "R"}, "output": {"0": "A", "1": "B"}}, [("Q", "A"), ("R", "B")]),
    "pandas, split": ({"columns": ["prompt", "output"], "index": [0], "data": [["Q", "A"]]}, [("Q", "A")]),
    "pandas, index": (
        {"0": {"prompt": "Q", "output": "A"}, "1": {"prompt": "R", "output": "B"}},
        [("Q", "A"), ("R", "B")],
    ),
    "every turn": (
        {
            "conversations": [
                {"from": who, "value": text} for who, text in zip(["human", "gpt"] * 2, "QARB", strict=True)
            ]
        },
        [("Q", "A"), ("Q\nA\nR", "B")],
    ),
    "a message a line": ([*ASKED, SAID, *ASKED, SAID], [("Q", "A"), ("Q\nA\nQ", "A")]),
    "a request, then its reply": ([{"model": "m", "messages": ASKED}, BODY], [("Q", "A")]),
    "history of a request": ({"messages": [*ASKED, SAID, *ASKED], "response": "B"}, [("Q\nA\nQ", "B")]),
    "two lists": (
        {"result": "done", "a": [{"prompt": "Q", "text": "A"}], "b": [{"text": "B"}]},
        [("Q", "A"), ("", "B")],
    ),
    "a gold answer": ({"question": "Q", "answer": "G", "response": None}, [("Q", "")]),
    "a gold answer beside a body": ({"answer": "G", "output": BODY}, [("", "A")]),
    "an extracted answer": ({"output": "So it is B.", "prediction": "B"}, [("", "So it is B.")]),
    "a rendered text": ({"text": "Q A", "prompt": "Q", "completion": "A"}, [("Q", "A")]),
}


def outline(items):
    return [None if isinstance(item, BadLine) else (item.request.text, item.reply.message.in_words) for item in items]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("name", EXPORTS)
def test_an_export(read, name, indent):
    saved, expected = EXPORTS[name]
    records = [*(saved if isinstance(saved, list) else [saved]), {"text": "last"}]
    assert outline(read(json.dumps(records, indent=2) if indent else jsonl(records))) == [*expected, ("", "last")]


def test_langfuse_as_a_table(read):
    rows = [observation(kind, input=json.dumps(ASKED), output=json.dumps(SAID)) for kind in ("SPAN", "GENERATION")]
    assert outline(read(table(rows))) == [("Q", "A")]


def test_parquet(read, tmp_path):
    rows = [{"messages": ASKED, "output": text, "score": 1.5} for text in ("A", None)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows * 300), tmp_path / "a")
    content = (tmp_path / "a").read_bytes()
    assert outline(read(content)) == [("Q", "A"), ("Q", "")] * 300
    with pytest.raises(GencheckError, match="cut off or damaged"):
        read(content[:-20])
    with pytest.raises(GencheckError, match="git lfs pull"):
        read("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "a.parquet")


@pytest.mark.parametrize(
    "record",
    [
        {"output": "Gold.", "prediction": LOOP},
        {"text": "A question?", "answer": LOOP},
        {"output": "Gold.", "gpt4_answer": LOOP},
        {"messages": [*ASKED, SAID], "response": LOOP},
        {"result": {"content": "Gold."}, "output": LOOP},
    ],
)
def test_two_fields_that_could_be_the_reply(command, write, record):
    path, name = write(jsonl([{"completion": "Fine."}, record])), list(record)[-1]
    status, _, err = command("audit", path)
    assert (status, name in err, "--reply-field" in err) == (2, True, True)
    status, out, _ = command("audit", write(jsonl([record])), "--reply-field", name)
    assert (status, f"reply: {name};" in squeezed(out)) == (1, True)


def test_fields_under_any_name(write):
    path = write(json.dumps({"rows": [{"text": "Q", "steps": [{"said": "A"}]}]}))
    run = gencheck.audit(path, reply_field="steps.0.said", prompt_field="text")
    assert (outline(run.exchanges), run.read_as) == ([("Q", "A")], ["JSON; reply: steps.0.said; prompt: text"])
    with pytest.raises(GencheckError, match="no reply field named told"):
        gencheck.audit(path, reply_field="told")


@pytest.mark.parametrize(
    ("failure", "blame"),
    [
        ({"error": "Error code: 400 - the schema is malformed"}, None),
        ({"error": {"message": "Too long.", "type": "invalid_request_error"}}, None),
        ({"response": {"error": {"message": "Slow down.", "code": 429}}}, None),
        ({"call_type": "completion", "status": "failure", "error_information": {"error_code": "401"}}, None),
        ({"text": "", "finish_reason": "abort"}, None),
        ({"error": "Read timed out."}, "unknown"),
        ({"error": "500 Server Error: the request was invalid somehow"}, "engine"),
    ],
)
def test_whose_error(write, failure, blame):
    run = gencheck.audit(write(jsonl([{"text": "Fine."}, failure])))
    assert (run.verdict, [found.blame for found in run.findings]) == (
        ("fail", [blame]) if blame else ("inconclusive", [])
    )


@pytest.mark.parametrize(
    ("content", "ending"),
    [
        (jsonl([{"prompt": "Q", "text": "A"}]), "saved --model MODEL"),
        ("A", "--model MODEL --prompt-file PROMPT.txt"),
        (jsonl([{"text": "A"}] * 2), "run URL --model MODEL"),
    ],
)
def test_a_pass_without_a_model_says_what_it_means(command, write, content, ending):
    status, out, _ = command("audit", path := write(content))
    assert (status, "Without a model, that is all that a pass means." in squeezed(out)) == (0, True)
    assert (run := gencheck.audit(path)).next_command.endswith(ending)
    assert (run.next_command in out, problems(run)) == (True, [])
