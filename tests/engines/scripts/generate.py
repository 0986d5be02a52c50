"""A user's own script, for `cmd:`. See completions.py."""

import argparse
import json
import sys
from pathlib import Path

from completions import complete, note_launch

parser = argparse.ArgumentParser()
parser.add_argument("--style", choices=["plain", "echo", "jsonl", "dict"], default="plain")
parser.add_argument("--file", type=Path)
parser.add_argument("--model")
for name, kind in {"max_tokens": int, "temperature": float, "top_k": int, "top_p": float, "seed": int}.items():
    parser.add_argument(f"--{name}", type=kind)
parser.add_argument("prompts", nargs="*")
settings = vars(parser.parse_args())
note_launch()

style, file, prompts = settings.pop("style"), settings.pop("file"), settings.pop("prompts")
print("loading the model", file=sys.stdout if style in ("jsonl", "dict") else sys.stderr)
for prompt in prompts or [(file.read_bytes() if file else sys.stdin.buffer.read()).decode()]:
    choice = complete(prompt, **settings)
    if style == "jsonl":
        print(json.dumps({"text": choice["text"], "finish_reason": choice["finish_reason"]}))
    elif style == "dict":
        print({"object": "text_completion", "choices": [choice]})
    else:
        print(prompt + choice["text"] if style == "echo" else choice["text"])
