"""Templates with which llama-server and Ollama parse the calls of Granite and SmolLM3.

Neither model's own template renders a call, and both engines learn their parser from that. The fixed text of each
comes from the model's own template.
"""

from gencheck.model.card import read_card
from gencheck.readers.apis.base import function_tool
from gencheck.records.message import Message
from rig.paths import GRANITE, SMOLLM3

_TOOL = function_tool("okapi", "A tool.", {"type": "object", "properties": {}})
_JINJA_CALL = """{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}"""
_GO_CALL = """{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}"""


def _prompt(model: str, *, system: str = "", **arguments: object) -> str:
    turns = [Message(role="system", content=system)] * bool(system) + [Message(role="user", content="Hi")]
    return read_card(model).render(turns, arguments)


def smollm3_jinja() -> str:
    template, content = read_card(SMOLLM3).template, """{{- content.lstrip("\\n") + "<|im_end|>\\n" -}}"""
    assert template
    calls = f"{{% for call in message.tool_calls or [] %}}<tool_call>\n{_JINJA_CALL}\n</tool_call>{{% endfor %}}"
    return template.source.replace(content, content.replace(" + ", f" -}}}}{calls}{{{{- "))


def granite_modelfile() -> str:
    start, end = "<|start_of_role|>{}<|end_of_role|>".format, "<|end_of_text|>\n"
    plain, with_tools = (_prompt(GRANITE, tools=tools).partition(end)[0] for tools in (None, [_TOOL]))
    calls = f"<tool_call>[{{{{ range .ToolCalls }}}}{_GO_CALL}{{{{ end }}}}]"
    return _modelfile(
        f"{{{{ if .System }}}}{start('system')}{{{{ .System }}}}",
        f"{{{{ else if .Tools }}}}{with_tools}{{{{ else }}}}{plain}{{{{ end }}}}{end}",
        f"{{{{ if .Tools }}}}{start('tools')}{{{{ json .Tools }}}}{end}{{{{ end }}}}",
        f'{{{{ range .Messages }}}}{{{{ if ne .Role "system" }}}}{start("{{ .Role }}")}{{{{ .Content }}}}',
        f"{{{{ if .ToolCalls }}}}{calls}{{{{ end }}}}{end}{{{{ end }}}}{{{{ end }}}}{start('assistant')}",
    )


def smollm3_modelfile() -> str:
    def head(**arguments: object) -> str:
        own, default = (_prompt(SMOLLM3, system=text, **arguments) for text in ("{{ .System }}", ""))
        own, default = (text.partition("<|im_start|>user")[0] for text in (own, default))
        return f"{{{{ if .System }}}}{own}{{{{ else }}}}{default}{{{{ end }}}}"

    before, _, after = _prompt(SMOLLM3, tools=[_TOOL]).partition(f"{_TOOL}\n")
    before, after = before[before.index("### Tools") :], after.partition("<|im_start|>")[0]
    empty_block = "{{ if not $.Think }}<think>\n\n</think>\n{{ end }}"
    calls = f"{{{{ range .ToolCalls }}}}<tool_call>\n{_GO_CALL}\n</tool_call>{{{{ end }}}}"
    return _modelfile(
        f"{{{{ if .Think }}}}{head(enable_thinking=True)}{{{{ else }}}}{head(enable_thinking=False)}{{{{ end }}}}",
        f"{{{{ if .Tools }}}}{before}{{{{ range .Tools }}}}{{{{ json . }}}}\n{{{{ end }}}}{after}{{{{ end }}}}",
        f'{{{{ range .Messages }}}}{{{{ if eq .Role "assistant" }}}}<|im_start|>assistant\n{empty_block}',
        "{{ if false }}<think>{{ .Thinking }}</think>{{ end }}",  # Ollama reads the tags here.
        f"{{{{ .Content }}}}{{{{ if .ToolCalls }}}}{calls}{{{{ end }}}}<|im_end|>\n",
        '{{ else if ne .Role "system" }}<|im_start|>user\n{{ .Content }}<|im_end|>\n{{ end }}{{ end }}',
        f"<|im_start|>assistant\n{empty_block}",
    )


def _modelfile(*template: str) -> str:
    return f'TEMPLATE """{"".join(template)}"""\nPARAMETER repeat_penalty 1.0\n'
