"""Transcripts and printouts as people paste them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gencheck
from gencheck.readers.base import BadLine
from gencheck.readers.sources import read_saved
from gencheck.records.errors import GencheckError
from tests.tiny import problems

TIMINGS = "total duration:       1.2s\nprompt eval count:    8 token(s)\neval rate:            73.72 tokens/s\n"
LOADING = (
    "build: 4100 (abc1234) with cc for x86_64\nllama_model_loader: loaded meta data with 30 key-value pairs\n"
    "main: chat template example:\n<|im_start|>system\nBe kind<|im_end|>\n\nsystem_info: n_threads = 4\n"
    "sampler params: \n\trepeat_last_n = 64, repeat_penalty = 1.000\ngenerate: n_ctx = 4096, n_batch = 2048\n\n"
)
INTERACTIVE = "== Running in interactive mode. ==\n - Press Ctrl+C to interject at any time.\n\n"
PERF = "llama_perf_context_print:        load time =     100.00 ms\n"
SPEED = "[ Prompt: 90.1 t/s | Generation: 40.2 t/s ]\n"
MLX_SPEED = "Prompt: 12 tokens, 90.1 tokens-per-sec\nGeneration: 32 tokens, 40.2 tokens-per-sec\n"
BODY = {"id": "cmpl-7", "choices": [{"text": "It is wet.", "index": 0, "finish_reason": "stop"}], "usage": {}}
RAIN, SNOW = ("What is rain?", "It is wet."), ("And snow?", "It is cold.\n\nVery cold.")

PASTES = {
    "ollama": (">>> What is rain?\nIt is wet.\n\n>>> And snow?\nIt is cold.\n\nVery cold.\n\n>>> /bye\n", [RAIN, SNOW]),
    "ollama, verbose": (
        "me@box:~$ ollama run tiny:1b\npulling manifest\nsuccess\n>>> /set verbose\nSet 'verbose' mode.\n"
        f">>> What is rain?\n\x1b[?25lIt is wet.\n\n{TIMINGS}>>> Send a message (/? for help)\nme@box:~$ \n",
        [RAIN],
    ),
    "ollama, one prompt": ('$ ollama run --verbose tiny "What is rain?"\nIt is wet.\n\n' + TIMINGS, [RAIN]),
    "ollama, wrapped": (f">>> What is rain?\n{'drop ' * 14}\nafter drop.\n", [(RAIN[0], f"{'drop ' * 14}after drop.")]),
    "ollama, cut at both ends": ("s wet.\n\n>>> And snow?\nIt is c", [("", "s wet."), ("", "It is c")]),
    "ollama, in an issue": ("I get this:\n```\n>>> What is rain?\nIt is wet.\n```\nIs that right?\n", [RAIN]),
    "llama-cli, one prompt": (
        f'./llama-cli -m a.gguf \\\n  -p "Rain is"\n{LOADING}Rain is wet. [end of text]\n\n{PERF}',
        [("Rain is", " wet.")],
    ),
    "llama-cli, chat": (
        f"{LOADING}{INTERACTIVE}system\nBe kind\n\n> What is rain?\nIt is wet.\n\n> And snow?\nIt is cold.\n\n"
        f"Very cold.\n\n> \n{PERF}Interrupted by user\n",
        [RAIN, SNOW],
    ),
    "llama-cli, echoed chat": (
        "system\nBe kind\nuser\nWhat is rain?\nassistant\nIt is wet.\n\n> EOF by user\n",
        [RAIN],
    ),
    "llama-cli, new": (
        "Loading model... \n\nmodel      : a.gguf\n\navailable commands:\n  /exit or Ctrl+C     stop or exit\n\n"
        f"> What is rain?\n\nIt is wet.\n\n{SPEED}\n> And snow?\n\nIt is cold.\n\nVery cold.\n\n{SPEED}"
        "\n> \n\nExiting...\n",
        [RAIN, SNOW],
    ),
    "llama-cli, with times and a spinner": (
        "0.00.659.175 I == Running in interactive mode. ==\n0.00.659.204 I \n> What is rain?\n|\b-\b \bIt is wet.\n",
        [RAIN],
    ),
    "llama-cli, quotation": (
        f"> Quote.\n\nHe said:\n\n> Hi\n\nNo more.\n\n{SPEED}",
        [("Quote.", "He said:\n\n> Hi\n\nNo more.")],
    ),
    "vllm": ("INFO 01-02 ready\nPrompt: 'What is rain?', Generated text: 'It is wet.'\nINFO 01-02 bye\n", [RAIN]),
    "vllm, ruled": (
        f"Generated Outputs:\n{'-' * 60}\nPrompt:    'And snow?'\nOutput:    {SNOW[1]!r}\n{'-' * 60}\n",
        [SNOW],
    ),
    "vllm, not quoted": (f"Prompt: And snow?\nGenerated text: {SNOW[1]}\n{'=' * 30}\n", [SNOW]),
    "vllm, cut at both ends": (
        "s wet.'\nPrompt: 'And snow?', Generated text: 'It is cold.\\",
        [("", "s wet."), (SNOW[0], "It is cold.")],
    ),
    "vllm, log": (
        "".join(f"INFO 01-02 Generated response c-1 (streaming delta): output: '{t}', x\n" for t in ("It is", " wet.")),
        [("", "It is wet.")],
    ),
    "mlx-lm": (f"$ mlx_lm.generate --prompt 'What is rain?'\n==========\nIt is wet.\n==========\n{MLX_SPEED}", [RAIN]),
    "mlx-lm, old": (f"==========\nPrompt: What is rain?\nIt is wet.\n==========\n{MLX_SPEED}", [RAIN]),
    "mlx-lm, no start": (f"s wet.\n==========\n{MLX_SPEED}", [("", "s wet.")]),
    "mlx-lm, no end": ("python -m mlx_lm generate\n==========\nIt is w", [("", "It is w")]),
    "mlx-lm, chat": ("[INFO] Starting chat session with a.\n>> What is rain?\nIt is wet.\n>> q\n", [RAIN]),
    "dict, no end": (f"{PERF}{repr(BODY)[:48]}", [("", "It is wet")]),
    "dict, no start": (repr(BODY)[9:], [("", "It is wet.")]),
    "dict, starts in its text": (repr(BODY)[43:], [("", "s wet.")]),
    "dict, shortened": (repr(BODY).replace("{}", "{...}").replace("'index': 0,", "...,"), [("", "It is wet.")]),
    "dict, broken over lines": (repr(BODY).replace(" wet", "\nwet"), [("", "It is\nwet.")]),
    "json, no end": (json.dumps(BODY, indent=2)[:-20], [("", "It is wet.")]),
    "json, no braces": ('"message": {\n  "content": "It is wet."\n},\n"finish_reason": "stop"\n', [("", "It is wet.")]),
    "json, then a shell prompt": (json.dumps(BODY) + "me@box:~$ \n", [("", "It is wet.")]),
    "curl": (
        """$ curl -i localhost:8000/v1/completions -d '{"model": "m", "prompt": "What is rain?"}'\n"""
        f"HTTP/1.1 200 OK\ncontent-type: application/json\n\n{json.dumps(BODY)}\n",
        [RAIN],
    ),
    "source code above": (
        f"out = llm(messages=[{{'role': 'user', 'content': [{{'type': 'text', 'text': question}}]}}])\n{BODY}\n",
        [("", "It is wet.")],
    ),
    "ollama's client": (
        "model='a' done=True done_reason='stop' message=Message(role='assistant', content='It is wet.', images=None)",
        [("", "It is wet.")],
    ),
    "chunked stream": (
        "HTTP/1.1 200 OK\n\n2f\n"
        + "\n1a\n".join(f'data: {{"choices": [{{"delta": {{"content": "{text}"}}}}]}}\n' for text in ("It is", " wet."))
        + "\ndata: [DONE]\n\n0\n",
        [("", "It is wet.")],
    ),
    "decoded with its prompt": (
        "<s>[INST] What is rain? [/INST] It is wet.</s>",
        [("[INST] What is rain? [/INST]", " It is wet.</s>")],
    ),
    "stream, cut at both ends": (
        'se}\n{"response": "It is", "done": false}\n{"response": " wet.", "done": false}\n{"respo',
        [("", "It is wet.")],
    ),
    "zsh": ('➜  ~ ollama run a "What is rain?"\nIt is wet.\n\n$ \n', [RAIN]),
    "text among logs": ("INFO 01-02 ready\nIt is wet.\nINFO 01-02 bye\n", [("", "It is wet.")]),
}


def last_prompt(request):
    return request.messages[-1].content if request.messages else request.prompt or ""


@pytest.mark.parametrize("fence", ["", "```", "``` shell"])
@pytest.mark.parametrize("name", PASTES)
def test_a_paste(read, name, fence):
    text, expected = PASTES[name]
    if fence and name in ("ollama, in an issue", "text among logs"):
        text, fence = text.replace("\n", "\r\n"), ""
    items = read(f"{fence}\n{text.rstrip(chr(10))}\n```\n" if fence else text)
    assert [(last_prompt(item.request), item.reply.text) for item in items] == expected


def test_a_later_turn_has_the_chat_so_far(read):
    _, second, third = read(">>> One\nA\n\n>>> Two\nB\n\n>>> /clear\nCleared session context\n>>> Three\nC\n")
    assert (second.request.text, third.request.text) == ("One\nA\nTwo", "Three")


def test_the_steps_of_ollamas_installer_are_no_turns(read):
    steps = ">>> Installing ollama to /opt\n>>> Downloading Linux arm64 bundle\n" + "#" * 60 + " 100.0%\n"
    (only,) = read(f"curl -fsSL https://example.com/install.sh | sh\n{steps}\n>>> Adding two and two...\nFour.\n")
    assert (last_prompt(only.request), only.reply.text) == ("Adding two and two...", "Four.")


def test_a_reply_quoted_under_the_engines_command_is_refused(write):
    with pytest.raises(GencheckError, match="looks like a log, a script"):
        read_saved(write("vllm serve tiny \\\n  --port 8000 \\\n  --dtype half\n# It says: plum Kettle ow\n"))


def test_reasoning_and_errors_in_a_transcript(read):
    first, second = read(
        ">>> Hi\nThinking...\nGreet.\n...done thinking.\n\nHello.\n\n>>> More\nError: the runner died\n"
    )
    assert (first.reply.reasoning, first.reply.text, second.reply.error) == ("Greet.", "Hello.", "the runner died")


@pytest.mark.parametrize(
    "text",
    [
        "Try it:\n>>> import math\n>>> math.floor(2.5)\n2",
        "Install it, then:\n```\nollama run tiny\n```\nThat opens a chat.",
        "She wrote:\n\n> The sea is calm.\n\nAnd so it was.",
        "Results\n==========\nAll is well.",
        "The API answers like this. " * 20 + f"\n```json\n{json.dumps(BODY)}\n```",
    ],
)
def test_a_reply_that_looks_a_little_like_a_transcript(write, text):
    assert read_saved(write(text)).format == "plain text"


@pytest.mark.parametrize("text", [LOADING + PERF, "INFO 01-02 ready\n" * 30])
def test_logs_alone_are_refused(write, text):
    with pytest.raises(GencheckError, match="no reply"):
        read_saved(write(text))


def test_a_cut_is_not_held_against_the_engine(write):
    call = {"function": {"name": "f", "arguments": '{"city": "Leeds"}'}}
    text = repr({"choices": [{"finish_reason": "tool_calls", "message": {"tool_calls": [call]}}]})
    assert problems(gencheck.audit(write(text[: text.index("eds")]))) == []
    whole, cut = read_saved(write(f"{BODY}\n{{'choices': [{{'text': '")).items
    assert (whole.reply.text, cut) == ("It is wet.", BadLine(2, "it is cut off before its reply"))


@given(st.sampled_from([text for text, _ in PASTES.values()]), st.integers(0, 300), st.integers(0, 600))
def test_any_part_of_a_paste_is_read_or_refused(read, text, start, end):
    try:
        assert read(text[start:end])
    except GencheckError as error:
        assert str(error).endswith(".")
