"""What the doctor is asked: a model and the options of `plan`, in a form that a report can carry."""

import argparse
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field, PositiveInt

from mla_dispatch.cli.arguments import DEFAULT_MODEL, config_source
from mla_dispatch.errors import ConfigError, printable
from mla_dispatch.facts import Scales
from mla_dispatch.matrix.options import Options
from mla_dispatch.model_config import heads_per_rank
from mla_dispatch.probing.environment import Record
from mla_dispatch.problem import CacheTraits, PlanOptions
from mla_dispatch.runtime.planner import Request
from mla_dispatch.spec import ModelSpec

SHAPE_OPTIONS = ("kv_cache_dtype", "index_cache_dtype", "page_size", "deterministic")
PLAIN_OPTIONS = (*SHAPE_OPTIONS, "max_tokens", "max_context", "strict", "scales", "memory")


class Question(Record, PlanOptions):  # type: ignore[misc]  # mypy does not see that Record is frozen too
    model: str
    tp: PositiveInt = 1
    spec: ModelSpec  # the config's file may not exist where a report is read
    kv_cache_dtype: str = str(Request.kv_cache_dtype)
    index_cache_dtype: str = str(Request.index_cache_dtype)
    strict: bool = False
    scales: Scales = "pow2"
    backends: dict[str, str] = Field(default_factory=dict)
    disabled: dict[str, str] = Field(default_factory=dict)  # backend -> what disabled it
    memory: PositiveInt | None = None  # bytes for one rank's cache
    caveats: tuple[str, ...] = ()  # what the model does that mla-dispatch does not

    @property
    def traits(self) -> CacheTraits:
        return CacheTraits(scales=self.scales)

    def request(self, matrix: str | None) -> Request:
        options = Options.from_arguments(self.backends, self.disabled, self.strict)
        options = replace(options, disabled=self.disabled)
        return Request(self.spec, options, self.kv_cache_dtype, self.index_cache_dtype, matrix, **self.plan_options())

    def has_shape_of(self, other: "Question") -> bool:
        """Whether timings made for one hold for the other."""
        return all(getattr(self, name) == getattr(other, name) for name in ("spec", *SHAPE_OPTIONS))


def ask(args: argparse.Namespace, recorded: Question | None = None) -> Question:
    """The command line's options, over a report's, over the defaults."""
    fields: dict[str, Any] = dict(recorded) if recorded else {}
    fields |= {name: getattr(args, name) for name in PLAIN_OPTIONS if getattr(args, name) is not None}
    tp = args.tp or fields.get("tp", 1)
    if recorded and args.model is None:
        model, spec = recorded.model, _shard_again(recorded, tp)
    else:
        model = DEFAULT_MODEL if args.model is None else args.model
        with warnings.catch_warnings(record=True, action="always") as caught:
            spec = ModelSpec.from_config(config_source(model), tp)
        fields["caveats"] = tuple(str(warning.message) for warning in caught)
    options = Options.from_arguments(_forced(args.backend or ()), ",".join(args.disable or ()))
    disabled = {name: origin.replace("disable=", "--disable") for name, origin in options.disabled.items()}
    fields |= {
        "backends": {**fields.get("backends", {}), **options.forced},
        "disabled": {**disabled, **fields.get("disabled", {})},
    }
    return Question.model_validate(fields | {"model": printable(model), "tp": tp, "spec": spec})


def _shard_again(recorded: Question, tp: int) -> ModelSpec:
    return replace(recorded.spec, num_heads=heads_per_rank(recorded.spec.num_heads * recorded.tp, tp))


def _forced(arguments: Sequence[str]) -> dict[str, str]:
    forced = {}
    for pair in (pair for argument in arguments for pair in argument.split(",")):
        op, equals, backend = pair.partition("=")
        if not equals:
            raise ConfigError(f"--backend takes OP=NAME, as in attend=triton, got {pair!r}")
        forced[op.strip()] = backend
    return forced
