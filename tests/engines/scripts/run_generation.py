"""Stands in for optimum-habana's run_generation.py, which needs a Gaudi card. See completions.py.

STAND_IN_BAD_FLAGS  flags, such as `trim_logits,reuse_cache`, that together switch to the server at STAND_IN_BAD_URL
"""

import argparse
import json
import os
import re
import sys
from pathlib import Path

from completions import IS_OLD, complete, note_launch

SPECIAL_TOKEN = re.compile(r"<\|\w+\|>|</?s>")

parser = argparse.ArgumentParser()
parser.add_argument("--model_name_or_path", required=True)
parser.add_argument("--prompt", nargs="*", default=["A first sentence", "A second sentence"])
parser.add_argument("--ignore_eos", action=argparse.BooleanOptionalAction, default=True)
parser.add_argument("--output_dir")
parser.add_argument("--top_k", type=int)
NUMBERS = {"max_new_tokens": 100, "max_input_tokens": 0, "batch_size": 1, "num_return_sequences": 1, "seed": 27}
for name, default in (NUMBERS | {"warmup": 3, "n_iterations": 5, "bucket_size": -1}).items():
    parser.add_argument(f"--{name}", type=int, default=default)
for name in ("temperature", "top_p"):
    parser.add_argument(f"--{name}", type=float, default=1.0)
for name in ("do_sample", "bf16", "use_kv_cache", "reuse_cache", "use_hpu_graphs", "trim_logits", "attn_softmax_bf16"):
    parser.add_argument(f"--{name}", action="store_true")
args = parser.parse_args()
note_launch()

if (bad_flags := os.environ.get("STAND_IN_BAD_FLAGS")) and all(getattr(args, name) for name in bad_flags.split(",")):
    os.environ["STAND_IN_URL"] = os.environ["STAND_IN_BAD_URL"]


def generate(prompt, number):
    if args.max_input_tokens > 0:  # With no tokenizer at hand, a word counts as a token.
        prompt = "".join(re.findall(r"\s*\S+\s*", prompt)[: args.max_input_tokens])
    sampler = {"temperature": 1.0, "top_k": args.top_k, "seed": args.seed + number}
    settings = sampler if args.do_sample else {"temperature": 0}
    text = complete(prompt, max_tokens=args.max_new_tokens, ignore_eos=args.ignore_eos or None, **settings)["text"]
    return SPECIAL_TOKEN.sub("", prompt + text)


print("01/02/2025 10:00:00 - INFO - __main__ - Single-device run.", file=sys.stderr)
print("============================= HABANA PT BRIDGE CONFIGURATION ===========================")
print(" PT_HPU_LAZY_MODE = 1")
print("Warming up\n" * args.warmup)
prompts = (args.prompt * args.batch_size)[: args.batch_size]
outputs = []
print("Input/outputs:")
for place, prompt in enumerate(prompts, 1):
    print(f"input {place}: {(prompt,)}")
    for sequence in range(1, args.num_return_sequences + 1):
        outputs.append((generate(prompt, len(outputs)),))
        print(f"output {sequence if IS_OLD else f'{place}.{sequence}'}: {outputs[-1]}")
    print()
if args.output_dir:
    texts = {"output": outputs[-1]} if IS_OLD else {"input": [[prompt] for prompt in prompts], "output": outputs}
    Path(args.output_dir).mkdir(parents=True, exist_ok=True)
    Path(args.output_dir, "results.json").write_text(json.dumps({"throughput": 101.5, **texts}, indent=4))
print("\nStats:", "-" * 60, "Throughput (including tokenization) = 101.5 tokens/second", "-" * 60, sep="\n")
