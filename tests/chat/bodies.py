"""One request of an agent, in each API: a question, a call, its result, and a second question."""

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "Get the weather."}
SYSTEM, RESULT = "Be brief.", "Sleet, and gusts from the northwest."
FIRST, SECOND = ({"role": "user", "content": text} for text in ("What's the weather in Tromsø?", "And in Lima?"))
_ARGUMENTS, _ID = '{"city": "Tromsø"}', "call_1"
_TOOLS = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
_ANSWER = {"role": "assistant", "content": "It is cold."}


def _chat(arguments):
    call = {"id": _ID, "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}]
    turns += [{"role": "tool", "tool_call_id": _ID, "content": RESULT}]
    return {"messages": [{"role": "system", "content": SYSTEM}, FIRST, *turns, _ANSWER, SECOND], "tools": _TOOLS}


PATHS = {
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "anthropic": "/v1/messages",
    "ollama": "/api/chat",
}
BODIES = {
    "chat": _chat(_ARGUMENTS) | {"model": "m", "max_tokens": 32, "temperature": 0},
    "ollama": _chat({"city": "Tromsø"}) | {"model": "m", "options": {"num_predict": 32, "temperature": 0}},
    "responses": {
        "model": "m",
        "instructions": SYSTEM,
        "input": [
            FIRST,
            {"type": "function_call", "call_id": _ID, "name": "get_weather", "arguments": _ARGUMENTS},
            {"type": "function_call_output", "call_id": _ID, "output": RESULT},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "It is cold."}]},
            SECOND,
        ],
        "tools": [TOOL | {"type": "function", "parameters": SCHEMA}],
        "max_output_tokens": 32,
        "temperature": 0,
    },
    "anthropic": {
        "model": "m",
        "system": SYSTEM,
        "messages": [
            FIRST,
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": _ID, "name": "get_weather", "input": {"city": "Tromsø"}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": _ID, "content": RESULT}]},
            _ANSWER,
            SECOND,
        ],
        "tools": [TOOL | {"input_schema": SCHEMA}],
        "max_tokens": 32,
        "temperature": 0,
    },
}
