"""Default runs of models that call tools, on each real engine."""

import pytest

import gencheck
from gencheck.reports.terminal import as_text
from rig import tool_templates
from rig.ggufs import gguf_file
from rig.paths import GRANITE, SMOLLM3, llama_cpp_program, ollama_program, python_of, require
from rig.python_servers import transformers_serve
from rig.servers import llama_server, ollama_server
from tests.chat.curl_lines import answers_to_curl_lines

pytestmark = pytest.mark.long
FILES = {GRANITE: "Q8_0", SMOLLM3: "Q4_K_M"}


def on_llama_server(model, *flags):
    require(llama_cpp_program("llama-server"))
    return llama_server(gguf_file(FILES[model], model=model), "-c", "8192", "-np", "1", *flags)


def on_ollama(model, modelfile):
    require(ollama_program())
    return ollama_server(gguf_file(FILES[model], model=model), modelfile)


def run_on(server, model, folder, **options):
    """Gives the run, and the first choice of what each curl line of its report gets."""
    memory, report = 8 * 10**9 if model == SMOLLM3 else None, folder / "report.md"
    with server as url:
        run = gencheck.run(url, model, max_memory=memory, markdown=str(report), out=str(folder / "run.json"), **options)
        choices = [answer["choices"][0] for answer in answers_to_curl_lines(report) if "choices" in answer]
    print(as_text(run), *choices, sep="\n")
    return run, [choice["message"] for choice in choices if "message" in choice]


def kinds(run):
    return {(found.id, found.params.get("kind")) for found in run.findings if found.severity != "info"}


def test_a_default_run_of_granite_on_llama_server(tmp_path):
    run, messages = run_on(on_llama_server(GRANITE), GRANITE, tmp_path)
    assert {("tool-call", "unparsed"), ("parameter-ignored", "named")} <= kinds(run)
    assert sum("get_weather" in message["content"] and "tool_calls" not in message for message in messages) >= 2


def test_smollm3_on_llama_server(tmp_path):
    run, messages = run_on(on_llama_server(SMOLLM3), SMOLLM3, tmp_path, only=["tools", "reasoning"])
    assert ("tool-call", "unparsed") in kinds(run)
    assert any("<tool_call>" in message["content"] for message in messages)


def test_llama_server_parses_smollm3_with_a_template_that_renders_calls(tmp_path):
    (file := tmp_path / "calls.jinja").write_text(tool_templates.smollm3_jinja())
    server = on_llama_server(SMOLLM3, "--chat-template-file", str(file))
    run, messages = run_on(server, SMOLLM3, tmp_path, only=["tools", "reasoning"])
    ignored = {found.params.get("parameter") for found in run.findings if found.severity != "info"}
    assert ignored == {"tool_choice", "parallel_tool_calls"}
    assert [len(message["tool_calls"]) for message in messages] == [2, 1]


@pytest.mark.parametrize(
    ("model", "modelfile", "only"),
    [
        (GRANITE, tool_templates.granite_modelfile, ["tools"]),
        (SMOLLM3, tool_templates.smollm3_modelfile, ["tools", "reasoning"]),
    ],
    ids=["granite", "smollm3"],
)
def test_a_sound_modelfile_passes_on_ollama(model, modelfile, only, tmp_path):
    run, _ = run_on(on_ollama(model, modelfile()), model, tmp_path, only=only)
    assert run.verdict == "pass"
    assert any("schemas out of the prompt: maxLength" in found.summary for found in run.findings)


def test_granite_on_transformers_serve(tmp_path):
    require(python_of("transformers-serve"))
    run, messages = run_on(transformers_serve(GRANITE), GRANITE, tmp_path, only=["tools"], depth="quick")
    assert ("tool-call", "unparsed") in kinds(run)
    assert any("get_weather" in message["content"] for message in messages)
