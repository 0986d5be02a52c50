"""A scripted model that answers the contract's prompts, for the fake libraries and functions."""

import re

END, TURN_END = "<|endoftext|>", "<|im_end|>"
_SCRIPTS = {
    "six,": " seven, eight, nine, ten, eleven, twelve" * 20,
    "apple": f"apple{TURN_END} and more{END}",
    "France": f"The capital of France is Paris.{END}",
}
_vocabulary = [END, TURN_END]


def encode(text):
    pieces = re.findall(r"<\|\w+\|>| ?\w+|.", text, re.S)
    _vocabulary.extend(piece for piece in dict.fromkeys(pieces) if piece not in _vocabulary)
    return [_vocabulary.index(piece) for piece in pieces]


def decode(ids, special=False):
    pieces = [_vocabulary[token] for token in ids]
    return "".join(piece for piece in pieces if special or not piece.startswith("<|"))


def render(messages):
    return "".join(f"<|im_start|>{each['role']}\n{each['content']}{TURN_END}\n" for each in messages)


def generate(prompt_ids, limit, ends=(0,), stop=()):
    """The ids, with the token that ended them, and the finish reason. Left alone, it misses the end of a turn."""
    prompt = decode(prompt_ids)
    ids = encode(next((reply for cue, reply in _SCRIPTS.items() if cue in prompt), END))[:limit]
    for count, token in enumerate(ids, 1):
        if token in ends or any(text in decode(ids[:count]) for text in stop):
            return ids[:count], "stop"
    return ids, "length"


def complete(prompt, limit=6):
    return decode(generate(encode(prompt), limit)[0])
