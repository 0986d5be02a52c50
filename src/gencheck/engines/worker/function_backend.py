"""Any Python function: it is given the arguments that its signature takes."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import sys
from pathlib import Path
from typing import Any

from .common import DEFAULT_LIMIT
from .function_results import ResultReader

SETTINGS = (
    *("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "n", "stream", "logit_bias", "json_schema"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("stop", "stop_token_ids", "stop_tokens", "ignore_eos", "min_tokens"),
)
_FORMS = ("prompt", "prompt_ids", "messages")
_OTHER_NAMES = {
    **dict.fromkeys(("input_ids", "token_ids", "prompt_token_ids", "ids"), "prompt_ids"),
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "repeat_penalty": "repetition_penalty",
    "temp": "temperature",
}
# For parameters with no default, when the request leaves the setting out. The others get None.
_WHEN_ABSENT = {
    "max_tokens": DEFAULT_LIMIT,
    **dict.fromkeys(("temperature", "top_p", "repetition_penalty"), 1.0),
    **dict.fromkeys(("min_p", "presence_penalty", "frequency_penalty"), 0.0),
    **dict.fromkeys(("top_k", "min_tokens"), 0),
    "n": 1,
    "do_sample": True,
}


def load(argument: str, options: dict[str, Any]) -> Backend:
    """Options are keyword arguments of every call."""
    place, _, name = argument.rpartition(":")
    if not place or not name:
        raise ValueError("the form is python:MODULE:FUNCTION or python:FILE.py:FUNCTION")
    sys.path.insert(0, str(Path.cwd()))
    module = _run_file(Path(place).expanduser()) if place.endswith(".py") else importlib.import_module(place)
    return Backend(functools.reduce(getattr, name.split("."), module), options)


def adopt(loaded: Any) -> Backend:
    return Backend(loaded, {})


def _run_file(path: Path) -> Any:
    sys.path.insert(0, str(path.resolve().parent))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    spec.loader.exec_module(module)
    return module


class Backend:
    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        self.function, self.options = function, options
        self.signature = _signature(function)
        parameters = self.signature.parameters.values()
        self.takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.reader = ResultReader()

    @functools.cached_property
    def roles(self) -> dict[str, str]:
        self.signature.bind_partial(**self.options)
        return _roles([each for each in self.named if each.name not in self.options])

    def describe(self) -> dict[str, Any]:
        offers = [role for role in self.roles.values() if role != "do_sample"]
        unnamed = ["max_tokens", "temperature"] if self.takes_any else []
        if hasattr(self.function, "offers"):
            offers, unnamed = [role for role in offers if role in _FORMS], list(self.function.offers)
        if unknown := set(unnamed) - {*_FORMS, *SETTINGS}:
            raise ValueError(f"its `offers` holds {', '.join(sorted(unknown))}, which gencheck does not know")
        return {
            "name": getattr(self.function, "__name__", type(self.function).__name__),
            "offers": {"native": list(dict.fromkeys([*offers, *unnamed]))},
            # Nothing says beforehand what a function returns, or how it counts.
            "may_echo": True,
            "gives_finish_reason": False,
            "counts_are_exact": False,
            "takes_concurrent_requests": False,
        }

    def generate(self, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [self.reader.read(self._call(request), request) for request in requests]

    def _call(self, request: dict[str, Any]) -> Any:
        values = {**self._prompt(request), **request["settings"]}
        if "temperature" in values and "do_sample" in self.roles.values():
            values["do_sample"] = values["temperature"] > 0
        arguments = dict(self.options)
        for name, role in self.roles.items():
            if role in values:
                arguments[name] = values.pop(role)
            elif self.signature.parameters[name].default is inspect.Parameter.empty:
                arguments[name] = _WHEN_ABSENT.get(role)
        if self.takes_any:
            arguments = {**values, **arguments}
        arguments.update(request["extra"])
        leading = [arguments.pop(each.name, each.default) for each in self.named if each.kind is each.POSITIONAL_ONLY]
        return self.function(*leading, **arguments)

    def _prompt(self, request: dict[str, Any]) -> dict[str, Any]:
        taken = {*self.roles.values(), *getattr(self.function, "offers", ())}
        forms = {form: request[form] for form in _FORMS if form in taken and form in request}
        if not forms:
            raise NotImplementedError(
                f"the function takes only {' or '.join(each for each in _FORMS if each in taken)}"
            )
        return forms


def _signature(function: Any) -> inspect.Signature:
    """A wrapper that names nothing, such as `f(*args, **kwargs)`, still takes the prompt first."""
    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())
    if parameters and parameters[0].kind is inspect.Parameter.VAR_POSITIONAL:
        parameters.insert(0, inspect.Parameter("prompt", inspect.Parameter.POSITIONAL_ONLY))
    return signature.replace(parameters=parameters)


def _roles(parameters: list[inspect.Parameter]) -> dict[str, str]:
    """For each parameter that gencheck can fill, what goes there. The first is the prompt, whatever its name."""
    roles: dict[str, str] = {}
    for place, parameter in enumerate(parameters):
        role = _OTHER_NAMES.get(parameter.name, parameter.name)
        if role in (*_FORMS, *SETTINGS, "do_sample"):
            roles[parameter.name] = role
        elif place == 0 and all(other.name != "prompt" for other in parameters):
            roles[parameter.name] = "prompt"
        elif parameter.default is parameter.empty:
            raise TypeError(f"gencheck has no value for its parameter `{parameter.name}`, which needs a default or -o")
    if not set(roles.values()) & set(_FORMS):
        raise TypeError("it has no parameter for the prompt")
    return roles
