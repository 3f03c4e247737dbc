"""What the doctor is asked: a model and the options of `plan`, in a form that a report can carry."""

import argparse
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from mla_dispatch.cli.arguments import DEFAULT_MODEL, config_source
from mla_dispatch.errors import ConfigError, printable
from mla_dispatch.facts import Scales
from mla_dispatch.matrix.options import Options
from mla_dispatch.model_config import heads_per_rank
from mla_dispatch.model_config.values import MOST_LAYERS
from mla_dispatch.probing.environment import Count, Record
from mla_dispatch.problem import CacheTraits, PlanOptions
from mla_dispatch.runtime.planner import Request
from mla_dispatch.spec import ModelSpec, layer_kinds

SHAPE_OPTIONS = ("kv_cache_dtype", "index_cache_dtype", "page_size", "deterministic", "batch_invariant")
PLAIN_OPTIONS = (*SHAPE_OPTIONS, "max_tokens", "max_context", "strict", "scales", "memory")


Pools = Annotated[int, Field(ge=0, lt=1 << 31)]


class Kind(Record):
    """A `LayerKind` in a report."""

    spec: ModelSpec
    name: str
    layers: tuple[int, ...]
    kv_pools: Pools
    index_pools: Pools


class Question(Record, PlanOptions):  # type: ignore[misc]  # mypy does not see that Record is frozen too
    model: str
    tp: Count = 1
    spec: ModelSpec  # the config's file may not exist where a report is read
    kinds: tuple[Kind, ...] = Field(default=(), max_length=MOST_LAYERS)  # all of the model's; older reports have none
    layer: int | None = None  # the only one that is asked about
    kv_cache_dtype: str = str(Request.kv_cache_dtype)
    index_cache_dtype: str = str(Request.index_cache_dtype)
    strict: bool = False
    scales: Scales = "pow2"
    backends: dict[str, str] = Field(default_factory=dict)
    disabled: dict[str, str] = Field(default_factory=dict)  # backend -> what disabled it
    memory: int | None = Field(default=None, gt=0, lt=1 << 63)  # bytes for one rank's cache
    caveats: tuple[str, ...] = ()  # what the model does that mla-dispatch does not

    @property
    def traits(self) -> CacheTraits:
        return CacheTraits(scales=self.scales)

    @property
    def specs(self) -> list[ModelSpec]:
        """Those that are asked about, `spec` first."""
        return list(dict.fromkeys([self.spec, *(kind.spec for kind in self.kinds if self.layer is None)]))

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
        fields |= _recorded_model(recorded, tp, args.layer)
    else:
        fields |= _read_model(DEFAULT_MODEL if args.model is None else args.model, tp, args.layer)
    options = Options.from_arguments(_forced(args.backend or ()), ",".join(args.disable or ()))
    disabled = {name: origin.replace("disable=", "--disable") for name, origin in options.disabled.items()}
    fields |= {
        "backends": {**fields.get("backends", {}), **options.forced},
        "disabled": {**disabled, **fields.get("disabled", {})},
    }
    return Question.model_validate(fields | {"tp": tp})


def _read_model(model: str, tp: int, layer: int | None) -> dict[str, Any]:
    source = config_source(model)
    with warnings.catch_warnings(record=True, action="always") as caught:
        kinds = tuple(Kind(**kind._asdict()) for kind in layer_kinds(source, tp))
        usual = next((kind for kind in kinds if kind.spec.index_heads), kinds[0])
        spec = usual.spec if layer is None else ModelSpec.from_config(source, tp, layer=layer)
    caveats = tuple(dict.fromkeys(printable(str(warning.message)) for warning in caught))
    return {"model": printable(model), "spec": spec, "kinds": kinds, "layer": layer, "caveats": caveats}


def _recorded_model(recorded: Question, tp: int, layer: int | None) -> dict[str, Any]:
    def shard_again(spec: ModelSpec) -> ModelSpec:
        return replace(spec, num_heads=heads_per_rank(spec.num_heads * recorded.tp, tp))

    kinds = tuple(kind.model_copy(update={"spec": shard_again(kind.spec)}) for kind in recorded.kinds)
    if layer is None:
        return {"spec": shard_again(recorded.spec), "kinds": kinds}
    for kind in kinds:
        if layer in kind.layers:
            return {"spec": kind.spec, "kinds": kinds, "layer": layer}
    raise ConfigError(f"the report does not describe layer {layer}; give the model's config with --model")


def _forced(arguments: Sequence[str]) -> dict[str, str]:
    forced = {}
    for pair in (pair for argument in arguments for pair in argument.split(",")):
        op, equals, backend = pair.partition("=")
        if not equals:
            raise ConfigError(f"--backend takes OP=NAME, as in attend=triton, got {pair!r}")
        forced[op.strip()] = backend
    return forced
