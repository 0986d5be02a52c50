"""What stands behind a stand-in: a scripted model, or an OpenAI-compatible server."""

import re
import zlib

import httpx2

END_OF_TURN, END_OF_TEXT = "<|im_end|>", "<|endoftext|>"
SPECIAL = {END_OF_TEXT: 0, "<|im_start|>": 1, END_OF_TURN: 2}
_SCRIPTS = {
    "five, six,": " seven, eight, nine, ten, eleven, twelve, thirteen, fourteen,",
    "apple": f"apple{END_OF_TURN}\n<|im_start|>user\nAnd once more?{END_OF_TURN}\n<|im_start|>assistant\n",
    "France": f"The capital of France is Paris.{END_OF_TURN}\n",
}


def split(text):
    return re.findall(r"<\|\w+\|>| ?\w+|.", text, re.S)


def token_id(piece):
    return SPECIAL.get(piece, len(SPECIAL) + zlib.crc32(piece.encode()) % 40_000)


def scripted(prompt, settings):
    """Answers the contract's prompts if it is asked to be greedy, and obeys every way of stopping."""
    script = next((script for cue, script in _SCRIPTS.items() if cue in prompt), " and so on")
    if settings.get("temperature", 1) and settings.get("top_k") != 1:
        script = " a sample"
    ends = {*settings.get("stop_token_ids", []), *map(token_id, settings.get("stop_tokens", []))}
    ends |= set() if settings.get("ignore_eos") else {SPECIAL[END_OF_TURN]}
    limit = settings.get("max_tokens", 16)
    pieces, ids, reason = [], [], "length"
    for piece in (split(script) * limit)[:limit]:
        ids.append(token_id(piece))
        if ids[-1] in ends or piece in settings.get("stop", []):
            reason = "stop"
            break
        pieces.append("" if piece in SPECIAL and settings.get("skip_special_tokens", True) else piece)
    prompt_ids = [token_id(piece) for piece in split(prompt)]
    return {
        "text": "".join(pieces),
        "token_ids": ids,
        "finish_reason": reason,
        "pieces": pieces,
        "prompt_ids": prompt_ids,
    }


def completions(url, token_ids=SPECIAL, **fixed):
    """A `generate` that asks a server's /v1/completions, in vLLM's words.

    `token_ids` maps end tokens' names to ids. `fixed` overrides fields of every request, and None leaves one out.
    """

    def generate(prompt, settings):
        fields = {"prompt": prompt, "return_token_ids": True, **settings, **fixed}
        body = {name: value for name, value in fields.items() if value is not None}
        if names := body.pop("stop_tokens", None):
            body["stop_token_ids"] = [token_ids[name] for name in names if name in token_ids]
        response = httpx2.post(f"{url}/v1/completions", json=body, timeout=600, trust_env=False)
        choice = response.raise_for_status().json()["choices"][0]
        return {
            "text": choice["text"],
            "token_ids": choice.get("token_ids") or [],
            "finish_reason": choice["finish_reason"],
            "prompt_ids": choice.get("prompt_token_ids") or [],
        }

    return generate


def pieces_of(result):
    return result.get("pieces") or split(result["text"])


def chatml(messages):
    turns = [f"<|im_start|>{message['role']}\n{message['content']}{END_OF_TURN}\n" for message in messages]
    return "".join(turns) + "<|im_start|>assistant\n"


def renamed(body, names):
    """The fields that `names` lists (the engine's name to ours) and that are set."""
    return {ours: body[theirs] for theirs, ours in names.items() if body.get(theirs) is not None}


def only(body, *names):
    return renamed(body, {name: name for name in names})
