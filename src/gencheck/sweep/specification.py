"""The matrix file."""

import math
import re
import shlex
import tomllib
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, Field, PrivateAttr, ValidationError, field_validator, model_validator

from gencheck.checks.table import is_a_name
from gencheck.engines.base import DEFAULT_TIMEOUT, parse_engine_options
from gencheck.engines.registry import takes_constructor_options
from gencheck.options import Options
from gencheck.records.base import Record
from gencheck.records.errors import GencheckError, first_line
from gencheck.records.files import describe_invalid, read_text
from gencheck.records.precision import Precision
from gencheck.records.run import Depth

Combination = dict[str, str]

MAX_FILE_BYTES = 2**20
MOST_AXES, MOST_VALUES = 32, 32
ALL_COMBINATIONS_UP_TO = 12
_MOST_PLACEMENTS = 1024


class ModelEntry(Record):
    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    baseline: str | None = None
    file: str | None = None
    """What `{model}` stands for in the command, if not `model`."""

    @property
    def name(self) -> str:
        return self.file or self.model or self.baseline or ""


class Specification(ModelEntry):
    launch: str | None = None
    target: str | None = None
    axes: dict[str, list[str]] = Field(min_length=1, max_length=MOST_AXES)
    exclude: list[dict[str, str] | list[str]] = Field(default_factory=list)
    models: list[ModelEntry] = Field(default_factory=list)
    strength: int = Field(2, ge=2, le=4)
    depth: Depth = "quick"
    only: list[str] = Field(default_factory=list)
    precision: Precision | None = None
    served_name: str | None = None
    python: str | None = None
    timeout: float = DEFAULT_TIMEOUT
    seed: int = 0
    strict: bool = False
    no_reference: bool = False
    _rules: list[Combination] = PrivateAttr(default_factory=list)

    @field_validator("precision", mode="before")
    @classmethod
    def _bits_may_be_a_number(cls, value: Any) -> Any:
        return str(value)

    @field_validator("models", mode="before")
    @classmethod
    def _a_name_will_do(cls, entries: Any) -> Any:
        return (
            [{"model": entry} if isinstance(entry, str) else entry for entry in entries]
            if isinstance(entries, list)
            else entries
        )

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not (self.launch or self.target):
            raise ValueError("it needs launch or target")
        if not (self.no_reference or all(entry.model or entry.baseline for entry in self.entries)):
            raise ValueError("it needs model or baseline, or --no-reference")
        if "{flags}" not in self._command and (self.launch or not takes_constructor_options(self.target)):
            raise ValueError("its command needs {flags}")
        for name, values in self.axes.items():
            if not 1 <= len(set(values)) == len(values) <= MOST_VALUES:
                raise ValueError(f"the axis {name} needs 1 to {MOST_VALUES} different values")
            for value in values:
                _require_closed_quotes(value)
        if all(map(is_a_name, self.axes.get("only", [""]))):
            raise ValueError("only stands below [axes], where it would be an axis; move it above")
        self._rules = [placed for rule in self.exclude for placed in self._placements(rule)]
        return self

    def _placements(self, rule: Combination | list[str]) -> list[Combination]:
        """In a list, a value that several axes have stands for any of them."""
        pairs = list(rule.items()) if isinstance(rule, dict) else [(None, value) for value in rule]
        values = [value for _, value in pairs]
        homes = [
            [name for name, held in self.axes.items() if value in held and axis in (None, name)]
            for axis, value in pairs
        ]
        if [] in homes:
            raise ValueError(f"exclude names {values[homes.index([])]!r}, which no such axis has")
        if math.prod(map(len, homes)) > _MOST_PLACEMENTS:
            raise ValueError(f"too many axes share the values {values}, so write that exclusion as {{axis = value, …}}")
        return [dict(zip(names, values, strict=True)) for names in product(*homes) if len(set(names)) == len(names)]

    @property
    def _command(self) -> str:
        return f"{self.launch or ''}{self.target or ''}"

    @property
    def entries(self) -> list[ModelEntry]:
        """One that names neither a model nor a baseline takes the file's own."""
        own = {"model": self.model, "baseline": self.baseline}
        return [entry if entry.model or entry.baseline else entry.model_copy(update=own) for entry in self.models] or [
            self
        ]

    @property
    def is_covered_in_part(self) -> bool:
        return math.prod(map(len, self.axes.values())) > ALL_COMBINATIONS_UP_TO and len(self.axes) > self.strength

    @property
    def defaults(self) -> Combination:
        return {name: values[0] for name, values in self.axes.items()}

    def changes(self, combination: Combination) -> Combination:
        return {name: value for name, value in combination.items() if value != self.axes[name][0]}

    def allows(self, combination: Combination) -> bool:
        return not any(rule.items() <= combination.items() for rule in self._rules)

    def combinations(self) -> list[Combination]:
        """All of them when they are few, else a covering array. The defaults come first."""
        if not self.is_covered_in_part:
            rows = [dict(zip(self.axes, values, strict=True)) for values in product(*self.axes.values())]
        else:
            from covertable import make

            rules = [
                {"operator": "fn", "requires": list(rule), "evaluate": partial(_escapes, rule)} for rule in self._rules
            ]
            made = make(self.axes, strength=self.strength, constraints=rules or None)
            rows = [self.defaults, *({name: row[name] for name in self.axes} for row in made)]
        unique = {tuple(row.values()): row for row in rows if self.allows(row)}
        return sorted(unique.values(), key=lambda row: len(self.changes(row)))

    def run_of(self, entry: ModelEntry, combination: Combination, base: Options) -> tuple[str | None, Options]:
        flags = " ".join(filter(None, combination.values()))

        def filled(text: str | None) -> str | None:
            if not text:
                return text
            model, is_command = entry.file or entry.model or "{model}", "{flags}" in text
            text = text.replace("{flags}", flags)
            if is_command and model != "{model}":  # Where it stands alone, a path with spaces stays one argument.
                text = re.sub(r"(?<!\S)\{model\}(?!\S)", lambda _: shlex.quote(model), text)
            return text.replace("{model}", model)

        shared = self.model_dump(include={"depth", "only", "precision", "served_name", "python", "timeout", "seed"})
        # With no {flags}, the values are a library engine's constructor options.
        constructor = {} if "{flags}" in self._command else parse_engine_options(shlex.split(flags))
        return filled(self.target), replace(
            base,
            model=entry.model,
            baseline=entry.baseline,
            launch=filled(self.launch),
            engine_options=constructor,
            strict=self.strict or base.strict,
            no_reference=self.no_reference,
            **shared,
        )


def _escapes(rule: Combination, row: Combination) -> bool:
    return any(row[name] != value for name, value in rule.items())


def _require_closed_quotes(value: str) -> None:
    try:
        shlex.split(value)
    except ValueError:
        raise ValueError(f"the value {value!r} has a quote that is not closed") from None


def read_specification(path: str, *, no_reference: bool = False) -> Specification:
    try:
        keys = tomllib.loads(read_text(path, MAX_FILE_BYTES))
        specification = Specification.model_validate(keys | ({"no_reference": True} if no_reference else {}))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise GencheckError(f"{path} is not valid TOML ({first_line(error)}); correct it.") from None
    except ValidationError as error:
        problem = describe_invalid(error)
        place = error.errors()[0]["loc"]
        if len(place) > 1 and place[0] == "axes" and place[1] in Specification.model_fields:
            problem = f"{place[1]} stands below [axes], where it would be an axis; move it above"
        raise GencheckError(f"{path} is not a valid matrix ({problem}); see docs/ci.md for its keys.") from None
    for entry in (specification, *specification.models):
        if entry.baseline and (beside := Path(path).parent / entry.baseline).exists():
            entry.baseline = str(beside)
        for name in ("model", "file"):
            if (given := getattr(entry, name)) and not Path(given).exists() and (Path(path).parent / given).exists():
                setattr(entry, name, str(Path(path).parent / given))
    return specification
