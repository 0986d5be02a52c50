"""The names under which people and engines save each part of an exchange."""

import re
from functools import lru_cache
from typing import Any

MAX_FIELD_DEPTH = 5

# Where a record has several names for one part, the earlier one wins.
SETTINGS = {
    "max_tokens": "max_tokens max_new_tokens max_completion_tokens max_output_tokens max_output_len n_predict "
    "num_predict",
    "temperature": "temperature temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty repeat_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "seed": "seed random_seed",
    "stop": "stop stop_sequences stop_words",
    "stop_token_ids": "stop_token_ids",
    "ignore_eos": "ignore_eos",
    "min_tokens": "min_tokens min_new_tokens",
    "logit_bias": "logit_bias",
    "json_schema": "json_schema",
    "tool_choice": "tool_choice",
    "parallel_tool_calls": "parallel_tool_calls",
}
_PARTS = {
    "custom_id": "custom_id",
    "id": "id request_id task_id question_id sample_id doc_id uid idx",
    "prompt": "prompt prompt_text text_input input_text input inputs question query prompts",
    "instruction": "instruction",
    "system": "system system_prompt",
    "messages": "messages conversation conversations chat",
    "prompt_ids": "prompt_token_ids prompt_ids input_ids input_token_ids",
    "tools": "tools functions",
    "chat_template_kwargs": "chat_template_kwargs",
    "images": "images image_data",
    "tool_calls": "tool_calls",
    "choices": "choices",
    "echoed": "generated_text text_output",
    "text": "completion response output reply generation output_text response_text completion_text model_output "
    "model_response prediction outputs completions responses generations text content result answer",
    "token_ids": "token_ids output_token_ids completion_token_ids generated_token_ids output_ids generated_ids",
    "tokens": "tokens",
    "reasoning": "reasoning_content thinking",
    "finish_reason": "finish_reason done_reason stop_type stop_reason",
    "prompt_tokens": "prompt_tokens input_tokens prompt_eval_count prompt_length",
    "tokens_evaluated": "tokens_evaluated",
    "completion_tokens": "completion_tokens output_tokens tokens_predicted eval_count generated_tokens "
    "generated_length",
    "error": "error",
    "status_code": "status_code",
    "do_sample": "do_sample",
    "asked": "request",
    "group": "body message parameters params sampling_params sampling settings options generation_config gen_kwargs "
    "generation_kwargs generation_settings config response_format usage details meta_info meta metadata data",
    **SETTINGS,
}
REPLY_PARTS = frozenset({"choices", "echoed", "text", "token_ids", "messages"})
PROMPT_PARTS = frozenset({"prompt", "instruction", "messages", "prompt_ids"})

_GROUPS = frozenset({"asked", "group", "prompt", "text"})
_NAMES = {
    name.replace("_", ""): (rank, part) for part, names in _PARTS.items() for rank, name in enumerate(names.split())
}
_QUOTED_NAME = re.compile(r"""["']([\w -]{1,40})["']\s*:""")


def _ranked(name: object) -> tuple[int, str] | None:
    # A flattened table names a column by its path, as in `settings.top_k`.
    return _NAMES.get(re.sub(r"[\W_]", "", str(name).rpartition(".")[2]).lower())


def part_named(name: object) -> str | None:
    """Letter case, spaces and separators do not count."""
    return ranked[1] if (ranked := _ranked(name)) else None


def names_an_exchange(text: str) -> bool:
    """Whether JSON or a printed dict, whole or not, has a field for a prompt or a reply."""
    return any(part_named(name) in REPLY_PARTS | PROMPT_PARTS for name in set(_QUOTED_NAME.findall(text)))


@lru_cache(maxsize=256)
def _plan(names: tuple[object, ...]) -> list[tuple[object, str]]:
    known = sorted((ranked, place) for place, name in enumerate(names) if (ranked := _ranked(name)))
    return [(names[place], part) for (_, part), place in known]


def parts_of(record: dict[Any, Any], depth: int = 1, asked: bool = False) -> dict[str, Any]:
    """The known fields of a record and of the groups inside it. An outer field wins."""
    parts: dict[str, Any] = {}
    groups = []
    for name, part in _plan(tuple(record)):
        value = record[name]
        if part in _GROUPS and isinstance(value, dict):
            groups.append((value, asked or part in ("asked", "prompt")))
        elif value is not None:
            parts.setdefault("prompt" if asked and part == "text" else part, value)
    if depth < MAX_FIELD_DEPTH:
        for group, group_asked in groups:
            parts = parts_of(group, depth + 1, group_asked) | parts
    return parts
