"""An OpenAI-compatible server that calls tools by rule, and gets one thing wrong. It proves the plumbing alone."""

import json
import re
from http.server import BaseHTTPRequestHandler

from gencheck.records.request import Request
from rig.loopback import handled_by
from tests.playback import Playback


def _calls(body, fault):
    """As (name, arguments)."""
    last, choice = body["messages"][-1], body.get("tool_choice")
    if last["role"] == "tool" or (choice == "none" and fault != "none"):
        return []
    if isinstance(choice, dict) and fault != "named":
        return [(choice["function"]["name"], {"city": "Oslo"})]
    calls = [("get_weather", {"city": city}) for city in re.findall(r" in ([A-Z]\w+)", last["content"])]
    if "note" in last["content"]:
        calls = [("save_note", {"text": 'She said "café"', "code": "007"})]
    if choice == "required" and fault != "required":
        calls = calls or [("get_time", {"city": "Oslo"})]
    return calls[:1] if body.get("parallel_tool_calls") is False and fault != "parallel" else calls


def _with_tools(body, fault):
    """The message and the finish reason."""
    calls = _calls(body, fault)
    if body["max_tokens"] < _length(calls) and fault != "cut":
        return {"content": ""}, "length"
    if not calls:
        return {"content": "It is cold, so wear a coat."}, "stop"
    if fault == "unparsed":
        texts = (f"<tool_call>{json.dumps({'name': name, 'arguments': values})}</tool_call>" for name, values in calls)
        return {"content": "".join(texts)}, "stop"
    entries = [
        {
            "id": "same" if fault == "ids" else f"call_{place}",
            "type": "function",
            "function": {"name": name, "arguments": values if fault == "object" else json.dumps(values)},
        }
        for place, (name, values) in enumerate(calls)
    ]
    return {"content": None, "tool_calls": entries}, "stop" if fault == "stop" else "tool_calls"


def _length(calls):
    return 12 * len(calls) or 8


def _deltas(message, fault):
    yield {"content": message["content"]}
    for place, call in enumerate(message.get("tool_calls", ())):
        index, arguments = 0 if fault == "indices" else place, call["function"]["arguments"]
        pieces = [arguments] if fault == "object" else [arguments[:5], arguments[5:]]
        yield {"tool_calls": [call | {"index": index, "function": {"name": call["function"]["name"]}}]}
        for piece in pieces[: 1 if fault == "stream" else None]:
            yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}


def _prompt_tokens(body, fault):
    kept = [message for message in body["messages"] if (message["role"], fault) != ("tool", "results")]
    return len(json.dumps([kept, None if fault == "no tools" else body["tools"]]).split())


def scripted_server(fault=""):
    plain = Playback()

    class Handler(BaseHTTPRequestHandler):
        def send(self, status, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.send(*((200, '{"data": [{"id": "mock"}]}') if self.path == "/v1/models" else (404, "{}")))

        def do_POST(self):
            body, usage = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), None
            if "messages" not in body:
                return self.send(404, "{}")
            if body.get("tools") and fault == "refuses":
                return self.send(400, '{"error": {"message": "auto tool choice requires --tool-call-parser"}}')
            if body.get("tools"):
                message, reason = _with_tools(body | {"tool_choice": "none"} if fault == "no tools" else body, fault)
                count = min(body["max_tokens"], _length(_calls(body, fault)))
                usage = {"prompt_tokens": _prompt_tokens(body, fault), "completion_tokens": count}
            else:
                reply = plain.generate(Request(messages=body["messages"]).but(max_tokens=body["max_tokens"]))
                message, reason = {"content": reply.text}, reply.finish_reason
            if not body.get("stream"):
                whole = {"choices": [{"index": 0, "message": message, "finish_reason": reason}], "usage": usage}
                return self.send(200, json.dumps(whole))
            choices = [*({"delta": delta} for delta in _deltas(message, fault)), {"delta": {}, "finish_reason": reason}]
            events = [json.dumps({"choices": [choice | {"index": 0}], "usage": usage}) for choice in choices]
            return self.send(200, "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]))

        def log_message(self, *_):
            pass

    return handled_by(Handler)
