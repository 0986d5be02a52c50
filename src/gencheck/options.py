"""Everything that a user can say about a run. Each place that needs some of it gets a small value."""

import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from importlib.metadata import version
from os import PathLike
from typing import Any, get_args

from gencheck.checks.prober import ProbePlan
from gencheck.checks.table import named
from gencheck.engines.base import DEFAULT_TIMEOUT, EngineOptions
from gencheck.engines.headers import parse_headers
from gencheck.engines.opening import Launch
from gencheck.judging.clock import Clock
from gencheck.judging.loading import ScorerSource
from gencheck.judging.pipeline import Criteria
from gencheck.judging.rerun import Rerun
from gencheck.model.card import require_model
from gencheck.model.hub import require_weights
from gencheck.records.baseline import load_baseline
from gencheck.records.catalogue import CATALOGUE
from gencheck.records.errors import GencheckError
from gencheck.records.files import is_a_stream, require_readable
from gencheck.records.precision import PRECISIONS, Precision
from gencheck.records.replacing import require_apart, require_replaceable
from gencheck.records.request import Request
from gencheck.records.run import Depth, Run
from gencheck.records.secrets import ApiKey, learn_keys
from gencheck.reference.options import DTYPES, ReferenceOptions

MOST_CONCURRENCY = 64
_LONGEST_RUN = 10**7


@dataclass(frozen=True)
class Options:
    model: str | None = None
    """A Hugging Face name, a folder or a GGUF file."""
    weights: str | None = None
    precision: Precision | None = None
    baseline: str | None = None
    reference: str | None = None
    """The URL of a trusted vLLM or SGLang deployment that scores the tokens."""
    no_reference: bool = False
    """Judge only what needs no weights, and let that pass."""
    device: str | None = None
    dtype: str | None = None
    max_memory: int | None = None
    trust_remote_code: bool = False

    served_name: str | None = None
    header: Sequence[str] = field(default=(), repr=False)
    """Each is `NAME: VALUE`."""
    python: str | None = None
    engine_options: Mapping[str, Any] = field(default_factory=dict)
    timeout: float = DEFAULT_TIMEOUT
    launch: str | None = None
    launch_log: str | None = None

    requests: Sequence[Request] = ()
    """The user's own case."""
    raw: bool = False
    """Send the user's prompts as they are, even to a chat model."""
    fetch_images: bool = False
    """Fetch the images that requests name by their URLs."""
    repeat: int = 1
    depth: Depth = "standard"
    only: Sequence[str] = ()
    seed: int = 0
    concurrency: int = 4
    collect_only: bool = False
    against: object = None

    reply_field: str | None = None
    prompt_field: str | None = None
    logprobs_field: str | None = None
    """Where a saved record holds them: a name, or a path with dots."""

    ray: str | None = None
    """`local`, or the address of the cluster that an audit is spread over."""
    ray_workers: int | None = None

    strict: bool = False
    accept: Sequence[str] = ()
    """The ids of warnings that are to be notes."""
    time_budget: float | None = None
    max_time: float | None = None
    shrink: bool = False
    """Look for the smallest request that shows each fault."""

    def __post_init__(self) -> None:
        learn_keys(self.launch, self.reference, self.against, repr(dict(self.engine_options)))
        self.key  # noqa: B018 - a bad header is refused now
        for name, allowed in (("depth", get_args(Depth)), ("precision", PRECISIONS), ("dtype", DTYPES)):
            if getattr(self, name) not in (None, *allowed):
                raise GencheckError(f"{getattr(self, name)!r} is no {name}; choose from {', '.join(allowed)}.")
        if self.repeat < 1 or not 1 <= self.concurrency <= MOST_CONCURRENCY or not self.timeout > 0:
            raise GencheckError(f"repeat and timeout must be positive, and concurrency from 1 to {MOST_CONCURRENCY}.")
        if self.max_time is not None and not 0 < self.max_time <= _LONGEST_RUN:
            raise GencheckError(f"max_time must be positive, and at most {_LONGEST_RUN:,} seconds.")
        for name in ("weights", "reference", "collect_only", "requests", "against"):
            if self.baseline and getattr(self, name):
                option = "--prompt" if name == "requests" else f"--{name.replace('_', '-')}"
                step = (
                    "add it with gencheck record --prompts, or use --model"
                    if name == "requests"
                    else "use --model instead"
                )
                raise GencheckError(f"--baseline cannot be combined with {option}; {step}.")
        for name in ("weights", "reference", "baseline", "collect_only"):
            if self.no_reference and getattr(self, name):
                raise GencheckError(f"--no-reference cannot be combined with --{name.replace('_', '-')}; drop one.")
        named(self.only)
        if unknown := [name for name in self.accept if name not in CATALOGUE]:
            raise GencheckError(f"There is no finding {unknown[0]} to accept; gencheck explain lists them.")
        if self.device and not re.fullmatch(r"cpu|mps|cuda(:\d+)?", self.device):
            raise GencheckError(f"There is no device {self.device}; use --device with cpu, cuda, cuda:N or mps.")
        if self.reference and not (self.model or self.weights):
            raise GencheckError("--reference needs the model's tokenizer too; add --model.")
        if (self.ray or self.ray_workers) and not (self.ray and (self.model or self.weights)):
            raise GencheckError("Ray spreads only the replay; give both --ray and --model.")
        if self.weights and self.reference:
            raise GencheckError("--weights needs a reference on this machine; leave --reference out.")

    def require_inputs(self, *others: str | PathLike[str] | None) -> list[str | PathLike[str] | None]:
        """Refuses a mistyped name. Gives every file that the command needs, since no report may replace one."""
        require_readable(*others)
        if self.baseline:  # The model is then only a name.
            if not is_a_stream(self.baseline):
                load_baseline(self.baseline)
        else:
            require_model(self.model)
        if self.weights:
            require_weights(self.weights)
        inputs = [self.baseline, self.model, self.weights, *others]
        if self.launch_log:
            require_apart(self.launch_log, inputs)
            require_replaceable(self.launch_log, None)
        return [*inputs, self.launch_log]

    @property
    def key(self) -> ApiKey:
        return ApiKey(headers=parse_headers(self.header, (self.model, self.served_name)))

    @property
    def for_engine(self) -> EngineOptions:
        return EngineOptions(self.model, self.served_name, self.timeout, self.python, self.engine_options, self.key)

    @property
    def for_launch(self) -> Launch | None:
        return Launch(self.launch, self.launch_log) if self.launch else None

    @property
    def for_probes(self) -> ProbePlan:
        # Two engines have to get the same requests.
        stops_early = self.depth != "deep" and not (self.collect_only or self.against)
        return ProbePlan(self.seed, self.depth, self.concurrency, stops_early, self.timeout)

    def for_scorer(self, target: object = None) -> ScorerSource:
        """`target` is the engine under test, whose API key the reference does not get."""
        local = ReferenceOptions(self.device, self.dtype, self.max_memory, self.weights)
        key = self.key.for_second_server("GENCHECK_REFERENCE_API_KEY", self.reference, target or self.launch)
        return ScorerSource(
            self.model or self.weights, local, self.trust_remote_code, self.reference, key, self.timeout
        )

    def for_judging(self, rerun: Rerun | None = None) -> Criteria:
        return Criteria(self.precision, self.only, Clock(self.time_budget), rerun or Rerun())

    def as_command(self, *words: object, **others: Any) -> Rerun:
        """`others` are the keywords that are no field here, such as the prompts and the files to write."""
        defaults, names = Options(), [each.name for each in fields(self) if each.name not in ("requests", "shrink")]
        changed = {name: getattr(self, name) for name in names if getattr(self, name) != getattr(defaults, name)}
        changed["header"] = [f"{name}: VALUE" for name, _ in self.key.headers]
        return Rerun(words, changed | others)

    def new_run(self, command: str) -> Run:
        is_live = command == "run"
        return Run(
            command=command,
            model=self.model or self.weights,
            baseline=self.baseline,
            weights=self.weights,
            launch=self.launch if is_live else None,
            precision=self.precision,
            no_reference=self.no_reference,
            depth=self.depth if is_live else None,
            seed=self.seed if is_live else None,
            strict=self.strict,
            accepted=list(self.accept),
            versions={
                "gencheck": version("gencheck"),
                "python": platform.python_version(),
                "system": platform.platform(),
            },
        )
