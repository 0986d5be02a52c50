"""The names under which people and engines save each part of an exchange."""

import re

# Where a record has several names for one part, the earlier one wins. The reply has rules of its own.
SETTINGS = {
    "max_tokens": "max_tokens max_new_tokens max_completion_tokens max_output_tokens max_output_len n_predict "
    "num_predict max_gen_toks",
    "temperature": "temperature temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty repeat_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "seed": "seed random_seed",
    "stop": "stop stop_sequences stop_words until",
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
    "prompt": "chosen_prompt prompt prompt_text text_input input_text input inputs question query prompts",
    "instruction": "instruction",
    "suffix": "suffix input_suffix",
    "system": "system system_prompt instructions",
    "messages": "messages conversation conversations chat",
    "prompt_ids": "prompt_token_ids prompt_ids input_ids input_token_ids",
    "tools": "tools functions",
    "chat_template_kwargs": "chat_template_kwargs",
    "images": "images image_data",
    "tool_calls": "tool_calls",
    "choices": "choices",
    "echoed": "generated_text text_output",
    "text": "chosen_reply completion response output reply generation output_text response_text completion_text "
    "model_output model_response generated assistant "
    "prediction predict pred outputs completions responses generations predictions text content "
    "result answer",
    "message": "message model llm",
    "token_ids": "token_ids output_token_ids completion_token_ids generated_token_ids output_ids generated_ids "
    "response_ids response_token_ids completion_ids generation_token_ids",
    "logprobs": "chosen_logprobs rollout_log_probs rollout_per_token_logps generation_log_probs response_logprobs "
    "sampling_per_token_logps completion_logprobs output_logprobs token_logprobs logprobs",
    "mask": "response_mask loss_mask env_mask tool_mask completion_mask",
    "prompt_mask": "prompt_mask",
    "attention_mask": "attention_mask",
    "response_length": "response_length",
    "gold": "gts ground_truth gold target label",
    "function_call": "function_call",
    "tokens": "tokens",
    "reasoning": "reasoning_content thinking reasoning",
    "refusal": "refusal",
    "finish_reason": "finish_reason done_reason stop_type stop_reason",
    "prompt_tokens": "prompt_tokens input_tokens prompt_eval_count prompt_length",
    "tokens_evaluated": "tokens_evaluated",
    "completion_tokens": "completion_tokens output_tokens tokens_predicted eval_count generated_tokens "
    "generated_length",
    "error": "error",
    "status_code": "status_code http_status",
    "status": "status",
    "do_sample": "do_sample",
    "asked": "request request_body responses_create_params",
    "group": "body response_body parameters params model_parameters sampling_params sampling settings options "
    "generation_config gen_kwargs generation_kwargs generation_settings config response_format usage details "
    "additional_kwargs response_metadata meta_info meta metadata data",
    **SETTINGS,
}
REPLY_PARTS = frozenset({"choices", "echoed", "text", "token_ids", "messages"})
PROMPT_PARTS = frozenset({"prompt", "instruction", "messages", "prompt_ids"})

_NAMES = {
    name.replace("_", ""): (rank, part) for part, names in _PARTS.items() for rank, name in enumerate(names.split())
}
_OF_A_MODEL = re.compile(
    r"(?:model|llm|gpt\w*|ai|assistant|generated|predicted|raw)(?:generation|answer|response|output|reply|completion)s?|"
    r"(?:response|output|completion|generation)\d+"
)
_NAME_IN_PRINT = re.compile(r"""["']([\w -]{1,40})["']\s*:|\b(\w{1,40})=""")


def bare(name: object) -> str:
    """Letter case, spaces and separators do not count. A flattened table names a column by its path."""
    return re.sub(r"[\W_]", "", str(name).rpartition(".")[2]).lower()


def ranked(name: object) -> tuple[int, str] | None:
    return _NAMES.get(plain := bare(name)) or (_NAMES["generated"] if _OF_A_MODEL.fullmatch(plain) else None)


def part_named(name: object) -> str | None:
    return known[1] if (known := ranked(name)) else None


def names_an_exchange(text: str) -> bool:
    """Whether JSON or a printed dict, whole or not, has a field for a prompt or a reply."""
    return any(part_named("".join(name)) in REPLY_PARTS | PROMPT_PARTS for name in set(_NAME_IN_PRINT.findall(text)))
