"""Stands in for TensorRT-LLM's examples/run.py, which needs an NVIDIA GPU. See completions.py.

STAND_IN_BOS       printed before the prompt (nothing by default)
STAND_IN_EOS       what an old release pads its output with (</s> by default)
STAND_IN_TEMPLATE  a built-in template, with {input_text}
"""

import argparse
import json
import os
import re
from pathlib import Path

from completions import IS_OLD, complete, note_launch

SAMPLER = {"temperature": 1.0, "top_p": 0.0, "min_p": 0.0}
PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}

parser = argparse.ArgumentParser()
parser.add_argument("--max_output_len", type=int, required=True)
parser.add_argument("--input_text", nargs=None if IS_OLD else "+", required=True)
for name in ("engine_dir", "tokenizer_dir", "log_level"):
    parser.add_argument(f"--{name}")
if not IS_OLD:
    for name, default in {"top_k": 1, "random_seed": 0, "end_id": None, "max_input_length": 923}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for name, default in (SAMPLER | PENALTIES).items():
        parser.add_argument(f"--{name}", type=float, default=default)
    parser.add_argument("--stop_words", nargs="+", action="append")
    parser.add_argument("--no_prompt_template", action="store_true")
    parser.add_argument("--use_py_session", action="store_true")
args = parser.parse_args()
note_launch()
bos = os.environ.get("STAND_IN_BOS", "")


def run_old():
    choice = complete(args.input_text, max_tokens=args.max_output_len, temperature=0)
    padding = args.max_output_len - choice.get("completion_tokens", 0) + 1 if choice["finish_reason"] == "stop" else 0
    print(f'Input: "{args.input_text}"')
    print(f'Output: "{choice["text"]}{os.environ.get("STAND_IN_EOS", "</s>") * padding}"')


def generate(prompt, stop_words):
    settings = {name: getattr(args, name) for name in PENALTIES} | {"temperature": 0}
    if args.top_k != 1 and (args.top_k or args.top_p):
        settings |= {name: getattr(args, name) for name in SAMPLER}
        settings |= {"top_k": args.top_k, "top_p": args.top_p or 1.0, "seed": args.random_seed}
    end_ids = None if args.end_id is None else [args.end_id]
    text = complete(prompt, max_tokens=args.max_output_len, stop_token_ids=end_ids, **settings)["text"]
    return text[: min((text.index(word) + len(word) for word in stop_words if word in text), default=None)]


def run_new():
    config = Path(args.engine_dir or "", "config.json")
    if args.engine_dir and config.exists():
        assert len(args.input_text) <= json.loads(config.read_text())["build_config"]["max_batch_size"]
    template = "{input_text}" if args.no_prompt_template else os.environ.get("STAND_IN_TEMPLATE", "{input_text}")
    for place, text in enumerate(args.input_text):
        # With no tokenizer at hand, a word counts as a token.
        prompt = "".join(re.findall(r"\s*\S+\s*", template.format(input_text=text))[-args.max_input_length :])
        output = generate(prompt, args.stop_words[place] if args.stop_words else [])
        print(f'Input [Text {place}]: "{bos}{prompt}"')
        print(f'Output [Text {place} Beam 0]: "{output}"')


print("[TensorRT-LLM] TensorRT-LLM version: 0.0.0")
print(f'[01/02/2025-10:00:00] [TRT-LLM] [I] Loading the engine from "{args.engine_dir}"')
run_old() if IS_OLD else run_new()
print('[TensorRT-LLM][INFO] Shut down "executor"')
