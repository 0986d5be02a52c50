"""Chat templates in each shape that models use for calls and reasoning, and a tiny model that carries any of them."""

import json
import shutil
from contextlib import contextmanager

from rig.servers import llama_server
from tests.families import gguf_of

_FRAME = """\
{%- set last = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}
{%- if tools %}TOOLS{% endif %}
{%- for m in messages %}
{%- if m.role == 'assistant' %}{{ '<|im_start|>assistant\\n' }}THOUGHT{{ m.content or '' }}
{%- if m.tool_calls %}CALLS{% endif %}{{ '<|im_end|>\\n' }}
{%- elif m.role == 'tool' %}{{ '<|im_start|>tool\\n' }}RESULT{{ '<|im_end|>\\n' }}
{%- else %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}OPENING{% endif %}"""


def _each_call(text, between=""):
    return f"{{% for c in m.tool_calls %}}{text}{{{{ {between!r} if not loop.last }}}}{{% endfor %}}"


def _each_argument(text, between=""):
    return f"{{% for k, v in c.function.arguments.items() %}}{text}{{{{ {between!r} if not loop.last }}}}{{% endfor %}}"


NAME, JSON, LINE = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}", "{{ '\\n' }}"
_OBJECT = f'{{"name": "{NAME}", "arguments": {JSON}}}'
_VALUE = "{{ v if v is string else v | tojson }}"

CALLS = {
    "JSON in tags": _each_call(f"<tool_call>{LINE}{_OBJECT}{LINE}</tool_call>", "\n"),
    "bare JSON": _each_call(f'{{"name": "{NAME}", "parameters": {JSON}}}'),
    "a JSON list": "[TOOL_CALLS][" + _each_call(_OBJECT[:-1] + ', "id": "{{ c.id }}"}', ", ") + "]",
    "the name as a key": "<use>[" + _each_call(f'{{"{NAME}": {JSON}}}', ", ") + "]</use>",
    "the name, then JSON": _each_call(f"[TOOL_CALLS]{NAME}[ARGS]{JSON}"),
    "a numbered name": "<calls>" + _each_call(f"<one>fn.{NAME}:{{{{ loop.index0 }}}}<with>{JSON}</one>") + "</calls>",
    "a tag for each argument": _each_call(
        f"<tool_call>{LINE}<function={NAME}>{LINE}"
        + _each_argument(f"<parameter={{{{ k }}}}>{LINE}{_VALUE}{LINE}</parameter>{LINE}")
        + f"</function>{LINE}</tool_call>",
        "\n",
    ),
    "key and value tags": _each_call(f"<do>{NAME}" + _each_argument(f"<k>{{{{ k }}}}</k><v>{_VALUE}</v>") + "</do>"),
    "Python": "<py>["
    + _each_call(NAME + "(" + _each_argument("{{ k }}={{ v | tojson }}", ", ") + ")", ", ")
    + "]</py>",
}

_THOUGHT = (
    "{% if m.reasoning_content WHEN %}{{ '<think>\\n' + m.reasoning_content | trim + '\\n</think>\\n\\n' }}{% endif %}"
)
DROPS_OLD, KEEPS_OLD = _THOUGHT.replace("WHEN", "and loop.index0 > last.user"), _THOUGHT.replace("WHEN", "")
SWITCH = "{% if enable_thinking is defined and not enable_thinking %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
OPENS = "{{ '<think>\\n' }}"
_TOOLS = (
    "{{ '<|im_start|>system\\nYou may use these tools:\\n' }}"
    "{% for t in tools %}LIST{{ '\\n' }}{% endfor %}{{ '<|im_end|>\\n' }}"
)


def template(
    calls=CALLS["JSON in tags"], *, tools="{{ t | tojson }}", result="{{ m.content }}", thought="", opening=""
):
    """Each argument is a piece of Jinja. An empty one leaves that part out."""
    parts = {"CALLS": calls, "RESULT": result, "THOUGHT": thought, "OPENING": opening}
    text = _FRAME.replace("TOOLS{%", _TOOLS.replace("LIST", tools) + "{%" if tools else "{%")
    for name, part in parts.items():
        text = text.replace(name, part, 1)
    return text


def thinking(**changes):
    return template(**{"thought": DROPS_OLD, "opening": SWITCH} | changes)


def with_template(model, source, folder):
    """A copy of the model, with this template and room for tools in its context."""
    shutil.copytree(model, folder)
    (folder / "chat_template.jinja").write_text(source)
    config = json.loads((file := folder / "config.json").read_text())
    file.write_text(json.dumps(config | {"max_position_embeddings": 8192}))
    return str(folder)


@contextmanager
def llama_server_with(source, folder, *flags):
    (file := folder / "served.jinja").write_text(source)
    context = ("-c", "8192", "-np", "1", "--override-kv", "llama.context_length=int:8192")
    with llama_server(gguf_of("llama"), *context, "--chat-template-file", str(file), *flags) as url:
        yield url
