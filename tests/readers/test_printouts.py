"""The printouts of run_generation.py and run.py, and output that echoes its prompt."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gencheck.readers.echo import without_echo
from gencheck.readers.sources import read_saved

RULE = "-" * 40


def pairs(items):
    return [(item.request.prompt, item.reply.text) for item in items]


@pytest.mark.parametrize(
    "content",
    [
        "Input/outputs:\ninput 1: ('A b',)\noutput 1.1: ('A b c\\nd',)\n\ninput 2: ('E',)\noutput 2.1: ('E f',)\n",
        "[1,0]<stdout>:input 1: ('A b',)\n[1,0]<stdout>:output 1: ('A b c\\nd',)\ninput 2: ('E',)\noutput 1: ('E f',)",
        f"Input/outputs:\n{RULE}\ninput 1: A b\noutput 1: A b c\nd\n{RULE}\ninput 2: E\noutput 2: E f\n{RULE}\n",
        "Batch n°1\nInput: ['A b', 'E']\nOutput: ['A b c\\nd', 'E f']\n",
    ],
)
def test_habana_printouts(write, content):
    saved = read_saved(write(f"INFO - Args: Namespace(bf16=True)\n{content}\nStats:\n"))
    items = list(saved.items)
    assert pairs(items) == [("A b", " c\nd"), ("E", " f")]
    assert items[0].notes == {"eos_may_be_ignored": True}
    assert (saved.engine.kind, saved.engine.gives_finish_reason) == ("habana", False)


def test_habana_results(read):
    new = {"throughput": 1.5, "input": [["A"], ["B"]], "output": [["A 1"], ["A 2"], ["B 3"], ["B 4"]]}
    assert pairs(read(json.dumps(new, indent=4))) == [("A", " 1"), ("A", " 2"), ("B", " 3"), ("B", " 4")]
    (old,) = read(json.dumps({"throughput": 1.5, "output": ["A 1"]}))
    assert (old.reply.text, old.notes) == ("A 1", {"eos_may_be_ignored": True, "echoes_prompt": True})


@given(prompt=st.text(min_size=1), text=st.text())
def test_habana_gives_back_any_text(read, prompt, text):
    assert pairs(read(f"input 1: {(prompt,)}\noutput 1.1: {(prompt + text,)}\n")) == [(prompt, text)]


@pytest.mark.parametrize(
    "labels",
    [
        ("Input", "Output"),
        ("Input [Text 0]", "Output [Text 0 Beam 0]"),
        ("Input [Text 3]", "Output [Text 3 Seq 1 Beam 0]"),
    ],
)
@given(text=st.text('a "\n\\{,</s>'))
def test_run_py_printouts(read, labels, text):
    log = '[01/02/2025-10:00:00] [TRT-LLM] [I] Loaded "engine"\n'
    printout = f'{log}{labels[0]}: "<s> def f():\n  """"\n{labels[1]}: "{text}"\n{log}$ echo "done"\n'
    assert pairs(read(printout)) == [('def f():\n  """', text)]


def test_a_run_py_paste_that_is_cut_off(read):
    assert pairs(read('Output [Text 0 Beam 0]: "a\nb</s></')) == [(None, "a\nb</s></")]


@pytest.mark.parametrize(
    ("prompt", "text", "rest"),
    [
        ("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", "user\nHi\nassistant\n\nYes", "\nYes"),
        ("[INST] Hi , you [/INST]", "<s> [INST] Hi, you [/INST] Yes", " Yes"),
        ("<s>Hi<|end|>\n<|assistant|>", "Hi\n Yes", " Yes"),
        ("Hi there", "Hi you", "Hi you"),
        ("<s>", " Yes", " Yes"),
    ],
)
def test_an_echo_is_found_without_its_special_tokens_and_spacing(prompt, text, rest):
    assert without_echo(prompt, text) == rest
