"""gencheck from Python. Each function returns the run; its options are the command's, as keywords."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gencheck.auditing.audit import audit_exchanges, audit_files
from gencheck.engines.opening import require_target
from gencheck.judging.rerun import Rerun
from gencheck.model.image_files import read_image
from gencheck.options import Options
from gencheck.readers.apis.openai_chat import message_of
from gencheck.readers.apis.table import with_settings
from gencheck.readers.base import Unreadable
from gencheck.readers.fields import read_record
from gencheck.readers.image_urls import with_images_fetched
from gencheck.readers.prompts import read_prompts, request_of
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.files import describe_invalid, read_text
from gencheck.records.miniature import WIDTH, Recipe
from gencheck.records.request import Request, Settings
from gencheck.records.run import Run
from gencheck.records.secrets import learn_keys
from gencheck.reports.formats import FORMATS, Outputs
from gencheck.runner.against import run_both
from gencheck.runner.live import run_engine
from gencheck.runner.served_model import with_ollama_tag

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Mapping[str, Any] | Request
"""Text, token ids, chat messages, or the body of an API request."""

Images = str | PathLike[str] | Sequence[str | PathLike[str]]
"""One file, or several."""

_QUESTION, _ANSWER_TOKENS = "Describe this image in detail.", 64
_OPTIONS = {field.name for field in fields(Options)}


def run(
    target: object = None,
    model: object = None,
    *,
    prompt: Prompt | None = None,
    prompts: Sequence[Prompt | PathLike[str]] | str | PathLike[str] = (),
    image: Images = (),
    listener: Listener | None = None,
    **keywords: Any,
) -> Run:
    """Probes a live engine: a URL, `KIND:ARGUMENT`, a loaded engine object or a function."""
    learn_keys(target)
    settings, outputs, options = _sorted_out({"model": model, **keywords})
    listed = [
        *([] if prompt is None else [prompt]),
        *([Path(prompts)] if isinstance(prompts, str | PathLike) else prompts),
    ]
    files = [each for each in listed if isinstance(each, PathLike)]
    images = _paths(image)
    own = [found for each in listed for found in (read_prompts(fspath(each)) if isinstance(each, PathLike) else [each])]
    if images and not own:
        own = [Request.chat(_QUESTION, **{"temperature": 0, "max_tokens": _ANSWER_TOKENS} | settings)]
    requests = _with_images([_request(each, settings) for each in own], images)
    if not requests and (settings or options.get("repeat", 1) != 1):
        raise GencheckError("Sampling settings and --repeat apply to your own prompts; add --prompt or --prompts.")
    if not all(request.has_prompt for request in requests):
        raise GencheckError("A prompt is empty; give it some text.")
    chosen = Options(**{"shrink": "markdown" in outputs.paths, **options}, requests=requests)
    chosen = with_ollama_tag(target, chosen)
    outputs.require_harmless(inputs := chosen.require_inputs(*files, *images))
    require_target(target, chosen.for_launch)
    if chosen.against is not None:
        require_target(chosen.against, None)
    typed = {"prompt": [each for each in listed if not isinstance(each, PathLike)], "prompts": files, "image": images}
    rerun = chosen.as_command("run", target, **typed, **settings, **outputs.paths)

    def judge() -> Run:
        whole = replace(chosen, requests=list(map(with_images_fetched, requests))) if chosen.fetch_images else chosen
        return (run_engine if chosen.against is None else run_both)(target, whole, listener or Listener(), rerun)

    return outputs.of(judge, inputs)


def audit(
    *files: str | PathLike[str],
    prompt: Prompt | PathLike[str] | None = None,
    image: Images = (),
    listener: Listener | None = None,
    **keywords: Any,
) -> Run:
    """Judges saved output. `prompt` (text, or a Path to read) and sampling settings supply what the files lack."""
    settings, outputs, options = _sorted_out(keywords)
    paths, prompt_file = [fspath(file) for file in files], fspath(prompt) if isinstance(prompt, PathLike) else None
    chosen, given = Options(**options), _request(read_text(prompt_file) if prompt_file else prompt or "", settings)
    typed = {"prompt_file": prompt_file} if prompt_file else {"prompt": prompt and [prompt]}
    if image and not given.has_prompt:
        raise GencheckError("--image goes with the prompt that the files lack; add --prompt.")
    (given,) = _with_images([given], _paths(image))
    rerun = chosen.as_command("audit", *paths, image=_paths(image), **typed, **settings, **outputs.paths)
    inputs = chosen.require_inputs(*paths, prompt_file, *_paths(image))
    return outputs.of(lambda: audit_files(paths, given, chosen, listener or Listener(), rerun), inputs)


def check(
    prompt: Prompt,
    output: str | Sequence[int] | Mapping[str, Any],
    model: object = None,
    *,
    finish_reason: str | None = None,
    logprobs: Any = None,
    mask: Any = None,
    **keywords: Any,
) -> Run:
    """Judges one reply in memory: text, token ids, or a message of OpenAI's chat API.

    With the engine's `logprobs` or a loss `mask`, the prompt and the output are ids, of one rollout or of a batch.
    """
    settings, outputs, options = _sorted_out({"model": model, **keywords})
    if not isinstance(output, str | Mapping) and model is None:
        raise GencheckError("Token ids can only be judged with their model; pass model=.")
    if logprobs is None and mask is None:
        reply = _reply(output).model_copy(update={"finish_reason": finish_reason})
        exchanges = [Exchange(id="1", request=_request(prompt, settings), reply=reply)]
    else:
        arrays = {"prompt_ids": prompt, "token_ids": output, "logprobs": logprobs, "response_mask": mask}
        exchanges = _rollouts({name: _as_lists(each) for name, each in arrays.items()} | settings)
    chosen = Options(**options)
    return outputs.of(lambda: audit_exchanges(exchanges, chosen, Listener()), chosen.require_inputs())


def _as_lists(values: Any) -> Any:
    if hasattr(values, "tolist"):
        return values.tolist()
    return list(map(_as_lists, values)) if isinstance(values, list | tuple) else values


def _rollouts(record: dict[str, Any]) -> list[Exchange]:
    exchanges = []
    for number, item in enumerate(read_record(record | {"id": "1"}, 0), 1):
        if not isinstance(item, Exchange) or not item.request.prompt_ids:
            problem = "it lacks token ids" if isinstance(item, Exchange) else item.problem
            raise GencheckError(f"The rollout cannot be read ({problem}); pass ids, with one logprob for each token.")
        exchanges.append(item.model_copy(update={"id": str(number), "notes": {}}))
    return exchanges


def conform(
    *models: str | PathLike[str],
    launch: str,
    prepare: str | None = None,
    width: int | None = None,
    jobs: int | None = None,
    listener: Listener | None = None,
    **keywords: Any,
) -> Run:
    """Checks an engine on the miniatures of these models, or of the default list."""
    from gencheck.miniatures.released import released, require_a_source
    from gencheck.sweep.conformance import Conformance

    learn_keys(prepare)
    _, outputs, options = _sorted_out({"launch": launch, **keywords})
    chosen, names = Options(**{"depth": "quick", **options}), list(dict.fromkeys(_paths(models)))
    recipes = [Recipe(source=name, seed=chosen.seed, width=width or WIDTH) for name in names or released()]
    for name in names:
        require_a_source(name)
    inputs = [*names, *chosen.require_inputs()]
    typed = {name: value for name, value in options.items() if value and name != "launch_log"}
    rerun = Rerun(("conform", *names), {"prepare": prepare, **typed, "width": width})
    conformance = Conformance(recipes, prepare, chosen, rerun, jobs or 1)
    return outputs.of(lambda: conformance.run(listener or Listener()), inputs)


def assert_passes(result: Run) -> Run:
    """Raises AssertionError, worded as the terminal report, unless the verdict is pass."""
    __tracebackhide__ = True
    if not result.passed:
        from gencheck.reports.terminal import as_text

        raise AssertionError("\n" + as_text(result))
    return result


def _sorted_out(keywords: dict[str, Any]) -> tuple[dict[str, Any], Outputs, dict[str, Any]]:
    given = {
        name: fspath(value) if isinstance(value, PathLike) else value
        for name, value in keywords.items()
        if value is not None
    }
    if unknown := sorted(set(given) - _OPTIONS - set(Settings.model_fields) - {*FORMATS, "redact"}):
        raise GencheckError(f"There is no option {unknown[0]}; see docs/python.md for those that exist.")
    for name in ("stop", "only", "header", "accept"):
        if isinstance(given.get(name), str):
            given[name] = [given[name]]
    if "precision" in given:
        given["precision"] = str(given["precision"])
    options = {name: value for name, value in given.items() if name in _OPTIONS}
    settings = {name: value for name, value in given.items() if name in Settings.model_fields and name not in options}
    return (
        settings,
        Outputs({name: given[name] for name in FORMATS if name in given}, bool(given.get("redact"))),
        options,
    )


def _paths(images: Images) -> list[str]:
    return [fspath(each) for each in ([images] if isinstance(images, str | PathLike) else images)]


def _with_images(requests: list[Request], paths: Sequence[str]) -> list[Request]:
    urls = list(map(read_image, paths))
    if urls and any(request.prompt_ids and not request.prompt for request in requests):
        raise GencheckError("An image cannot be added to token ids; give the prompt as text.")
    return [request.adding_images(urls) if urls and request.has_prompt else request for request in requests]


def _ids(tokens: Any) -> list[int]:
    try:
        return [operator.index(token) for token in (tokens.tolist() if hasattr(tokens, "tolist") else tokens)]
    except TypeError:
        raise GencheckError("Token ids must be one flat sequence of integers; pass one row of a batch.") from None


def _reply(output: Any) -> Reply:
    if not isinstance(output, Mapping):
        return Reply(text=output) if isinstance(output, str) else Reply(token_ids=_ids(output))
    try:
        turn = message_of({"role": "assistant", "content": "", **output})
    except (AttributeError, TypeError, ValueError):
        raise GencheckError("The reply is not a message of OpenAI's chat API; pass choices[0].message.") from None
    calls, refusal = turn.tool_calls, output.get("refusal")
    return Reply(text=turn.content, reasoning=turn.reasoning, calls=calls, tool_calls=bool(calls), refusal=refusal)


def _request(prompt: Any, settings: dict[str, Any]) -> Request:
    """A request's own settings come before the general ones."""
    try:
        if isinstance(prompt, str):
            prompt = Request(prompt=prompt or None)
        elif isinstance(prompt, Mapping):
            prompt = request_of(dict(prompt))
        elif not isinstance(prompt, Request):
            is_chat = len(prompt) > 0 and isinstance(prompt[0], Mapping)
            prompt = request_of({"messages": list(map(dict, prompt))}) if is_chat else Request(prompt_ids=_ids(prompt))
        return with_settings(prompt, Settings(**settings))
    except (ValidationError, Unreadable) as error:
        problem = describe_invalid(error) if isinstance(error, ValidationError) else error
        raise GencheckError(f"The request is not valid ({problem}); correct it.") from None
