import json
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gencheck
from gencheck.lint.end_tokens import KNOWN_TO_LLAMA_CPP
from gencheck.model.card import read_card
from gencheck.model.gguf_file import read_gguf
from gencheck.records.errors import GencheckError
from rig.ggufs import gguf_file
from rig.paths import SMOLLM, converter, model_folder


@pytest.fixture
def lint(command, tmp_path):
    def run(*arguments):
        _, out, _ = command("lint", *arguments, "--out", tmp_path / "run.json")
        return gencheck.load_run(tmp_path / "run.json"), " ".join(out.split())

    return run


def small_files(folder, **changes):
    """SmolLM2's files without its weights, with changes to the JSON files that the keywords name."""
    for file in model_folder(SMOLLM).glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    for name, fields in changes.items():
        path = folder / f"{name}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return folder


def test_a_turn_that_ends_with_another_token_than_eos(lint, tmp_path):
    run, out = lint(small_files(tmp_path, tokenizer_config={"eos_token": "<|endoftext|>"}))
    found = run.finding("end-tokens")
    assert found.params["token"] == "<|im_end|>"
    assert "vLLM" not in found.params["engines"]
    assert 'DeepSpeed-MII: stop=["<|im_end|>", "<|endoftext|>"]' in out


def test_declared_traps(lint, tmp_path):
    changes = {
        "tokenizer_config": {"add_bos_token": True},
        "generation_config": {"repetition_penalty": 1.05},
        "config": {"rope_scaling": {"type": "longrope"}},
    }
    run, _ = lint(small_files(tmp_path, **changes))
    assert {finding.id for finding in run.findings} >= {"bos", "sampling-defaults", "rope-scale"}


@pytest.mark.slow
def test_a_gguf_file_against_its_source(lint):
    assert lint(gguf_file("f16"), "--model", SMOLLM)[0].findings == []
    run, _ = lint(gguf_file("f16", "no-stop"), "--model", SMOLLM)
    assert {finding.id for finding in run.findings} == {"end-tokens", "tokenizer", "chat-template"}


@given(st.binary(max_size=200))
def test_a_damaged_header_is_read_or_refused(tmp_path_factory, rest):
    path = tmp_path_factory.getbasetemp() / "damaged.gguf"
    path.write_bytes(b"GGUF\x03\0\0\0" + (1).to_bytes(8, "little") * 2 + rest)
    with pytest.raises(GencheckError, match="download it again"):
        read_gguf(path)


def test_a_pass_says_that_the_tensors_were_not_checked(lint):
    run, out = lint(gguf_file("f16"))
    assert run.verdict == "pass"
    assert "Not checked" in out
    assert run.not_checked == ["Tensors: give --model SOURCE to compare them with the source model's."]


TURNS = "{%% for m in messages %%}<|im_start|>{{ m.role }}\n{{ m.content }}%s\n{%% endfor %%}"
OPENING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% else %}{{ '<|im_end|>' }}{% endif %}"


@pytest.mark.parametrize(
    ("closing", "ends"), [("<file_sep><|im_end|>", {"<|im_end|>"}), ("<file_sep>", {"<file_sep>", "<|im_end|>"})]
)
def test_a_turn_that_closes_with_two_tokens(command, tmp_path, closing, ends):
    folder = small_files(tmp_path, tokenizer_config={"chat_template": TURNS % closing + OPENING})
    assert set(read_card(str(folder)).end_tokens.values()) == ends
    assert (command("lint", folder)[0] == 0) == (len(ends) == 1)


def test_the_end_tokens_that_llama_cpp_knows_are_those_of_its_source():
    source = (converter().with_name("src") / "llama-vocab.cpp").read_text()
    listed = source.partition("tokens that cause end-of-generation")[2].partition("special_eog_ids.insert(t.second)")[0]
    assert set(re.findall(r'^\s+\|\| t.first == "(.+?)"', listed, re.M)) == KNOWN_TO_LLAMA_CPP


CALLS_END_APART = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.tool_calls %}{{ m.tool_calls[0].function.name }}END"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("ending", "declared", "severity"),
    [("<reponame>", [2], "error"), ("<reponame>", [2, 4], "warning"), ("<reponame><|im_end|>", [2], None)],
)
def test_an_end_token_that_only_a_tool_call_uses(lint, tmp_path, ending, declared, severity):
    template = {"chat_template": CALLS_END_APART.replace("END", ending)}
    run, _ = lint(small_files(tmp_path, tokenizer_config=template, generation_config={"eos_token_id": declared}))
    found = [
        (f.severity, "<reponame> (id 4) ends a tool call" in f.summary) for f in run.findings if f.id == "end-tokens"
    ]
    assert found == ([(severity, True)] if severity else [])


@pytest.mark.parametrize("pointer", ["version https://git-lfs.github.com/spec/v1\nsize 9\n", None])
@pytest.mark.parametrize(
    ("changes", "verdict"),
    [({}, "pass"), ({"eos_token": "<|endoftext|>"}, "fail"), ({"added_tokens_decoder": {}}, "inconclusive")],
)
def test_without_the_vocabulary(lint, tmp_path, pointer, changes, verdict):
    ends = {"eos_token_id": 0 if verdict == "fail" else 2}
    folder = small_files(tmp_path, tokenizer_config=changes, generation_config=ends, config=ends)
    for name in ("tokenizer.json", "vocab.json", "special_tokens_map.json"):
        (folder / name).unlink()
    if pointer:
        (folder / "tokenizer.json").write_text(pointer)
    run, out = lint(folder)
    assert (run.verdict, "git lfs pull" in out) == (verdict, bool(pointer))
    assert "it needs the vocabulary" in out


def test_a_tokenizer_that_is_only_in_tiktokens_format_is_not_guessed(lint, tmp_path):
    folder = small_files(tmp_path)
    (folder / "tokenizer.json").rename(folder / "tiktoken.model")
    assert "only as tiktoken.model" in " ".join(lint(folder)[1].split())


def test_a_tokenizer_that_transformers_cannot_load_is_not_said_to_agree(lint, tmp_path):
    remote = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    run, out = lint(small_files(tmp_path, tokenizer_config=remote, config={"model_type": "own"}))
    assert (run.verdict, "transformers cannot load the tokenizer" in out) == ("pass", True)
