"""From the arguments of `plan` to a plan: probe, decide, try, bind. The doctor shares the deciding."""

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from mla_dispatch.errors import ConfigError, FallbackWarning, NoKernelError, require_positive_int
from mla_dispatch.formats import format_for
from mla_dispatch.matrix.cache_formats import resolve_cache_format, resolve_index_format
from mla_dispatch.matrix.choose import decide
from mla_dispatch.matrix.decision import Decision
from mla_dispatch.matrix.explain import describe_problem
from mla_dispatch.matrix.loading import load_matrix
from mla_dispatch.matrix.names import VENDORS
from mla_dispatch.matrix.options import Options, Tuning
from mla_dispatch.ops.workspace import Workspace
from mla_dispatch.probing.environment import Environment
from mla_dispatch.probing.gpu import read_gpu, resolve_device
from mla_dispatch.probing.machine import probe_without
from mla_dispatch.problem import CacheTraits, PlanOptions, Problem, Shard
from mla_dispatch.runtime.executor import Executor
from mla_dispatch.runtime.plan import Plan
from mla_dispatch.runtime.ranks import failing_together, plan_together, shard_of
from mla_dispatch.runtime.shards import Exchange, sharded_executor
from mla_dispatch.runtime.trial import decide_by_trial
from mla_dispatch.runtime.tuning import load_tuning
from mla_dispatch.spec import ModelSpec

SCORE_BYTES = 128 << 20


@dataclass(frozen=True)
class Request(PlanOptions):
    """What the caller asked for, before any of it is resolved."""

    spec: ModelSpec
    options: Options
    kv_cache_dtype: str | torch.dtype = "auto"
    index_cache_dtype: str | torch.dtype = "fp8"
    matrix: str | os.PathLike[str] | None = None
    stored_tuning: bool = True  # whether to use what `mla-dispatch tune` saved, if the options bring no tuning
    shard: Shard | None = None


def plan(
    spec: ModelSpec,
    kv_cache_dtype: str | torch.dtype = Request.kv_cache_dtype,
    *,
    device: torch.device | str | int | None = None,
    page_size: int = Request.page_size,
    max_tokens: int = Request.max_tokens,
    max_context: int = Request.max_context,
    index_cache_dtype: str | torch.dtype = Request.index_cache_dtype,
    backends: Mapping[str, str] | None = None,
    disable: Iterable[str] | None = (),
    deterministic: bool = Request.deterministic,
    strict: bool = False,
    score_bytes: int = SCORE_BYTES,
    matrix: str | os.PathLike[str] | None = None,
    environment: Environment | None = None,
    group: Any = None,
    check: bool = False,
    batch_invariant: bool = Request.batch_invariant,
    shard: Literal["indexer", "context"] | None = None,
    interleave: int = 1,
    share_workspace: Plan | None = None,
) -> Plan:
    """Chooses a kernel for every op. docs/api.md describes the options."""
    with failing_together(group):
        require_positive_int("score_bytes", score_bytes)
        if not isinstance(environment, Environment | None):
            raise ConfigError(
                f"environment must come from md.probe or Environment.from_json, got {type(environment).__name__}"
            )
        request = Request(
            spec,
            Options.from_arguments(backends, disable, _flag("strict", strict)),
            kv_cache_dtype,
            index_cache_dtype,
            matrix,
            page_size=page_size,
            max_tokens=max_tokens,
            max_context=max_context,
            deterministic=_flag("deterministic", deterministic),
            batch_invariant=_flag("batch_invariant", batch_invariant),
            shard=shard_of(group, shard, interleave),
        )
        place = resolve_device(device)
        workspace = None if share_workspace is None else _workspace_of(share_workspace, place)
        planner = _Planner(request, place, environment, score_bytes, _flag("check", check), group, workspace)
    return planner.plan(kv_cache_dtype) if group is None else plan_together(group, kv_cache_dtype, planner.plan)


def problem_for(request: Request, environment: Environment, traits: CacheTraits | None = None) -> Problem:
    matrix, spec, shard = load_matrix(request.matrix), request.spec, request.shard
    if not isinstance(spec, ModelSpec):
        raise ConfigError(f"spec must be a ModelSpec, got {type(spec).__name__}; see ModelSpec.from_config")
    if shard and shard.kind == "context":  # a rank attends with everyone's heads, and the merge applies the sink
        spec = replace(spec, num_heads=spec.num_heads * shard.world, sinks=False)
    asked, _ = resolve_cache_format(matrix, request.kv_cache_dtype, environment.gpu.sm if environment.gpu else None)
    return Problem(
        spec,
        format_for(asked, spec.kv_lora_rank, spec.rope_dim),
        resolve_index_format(matrix, request.index_cache_dtype),
        traits or CacheTraits(),
        shard=shard,
        **request.plan_options(),
    )


def decide_request(request: Request, environment: Environment, traits: CacheTraits | None = None) -> Decision:
    """Launches nothing, and does not raise for an op that no kernel serves."""
    matrix, problem = load_matrix(request.matrix), problem_for(request, environment, traits)
    options = replace(request.options, tuning=tuning_for(request, environment, problem))
    facts = dict.fromkeys(problem.features | problem.demands("top_k"), True) | problem.facts()
    relevant = environment.with_verdicts(*(verdict for verdict in environment.verdicts if verdict.covers(facts)))
    return replace(decide(matrix, relevant, problem, options), environment=environment)


def tuning_for(request: Request, environment: Environment, problem: Problem) -> Tuning:
    if request.options.tuning or not request.stored_tuning or environment.supposed:
        return request.options.tuning
    return load_tuning(environment, problem)


def require_served(decision: Decision) -> Decision:
    if decision.unserved:
        traits = decision.problem.traits
        wrapped = "" if traits == CacheTraits() else f", for a wrapped cache with {traits}"
        details = "\n".join(f"{op}:\n{decision.reasons(op)}" for op in decision.unserved)
        raise NoKernelError(
            f"no kernel can run {' or '.join(decision.unserved)} on {describe_problem(decision)}{wrapped}.\n{details}"
        )
    return decision


@dataclass(frozen=True)
class _Planner:
    request: Request
    device: torch.device
    environment: Environment | None  # the caller's, in place of a probe
    score_bytes: int
    check: bool
    group: Any
    workspace: Workspace | None

    def plan(self, kv_cache_dtype: str | torch.dtype) -> Plan:
        """The dtype is apart, since ranks may have to settle on another."""
        request = replace(self.request, kv_cache_dtype=kv_cache_dtype)
        environment = self.environment or probe_without(self.device, self._unusable_backends())

        def decide_for(traits: CacheTraits) -> Decision:
            def decide_in(environment: Environment) -> Decision:
                return require_served(decide_request(request, environment, traits))

            if self.device.type != "cuda":
                return decide_in(environment)
            return decide_by_trial(decide_in, environment, self.device, remember=self.environment is None)

        make_executor: Callable[..., Executor] = Executor
        if request.shard:
            make_executor = functools.partial(sharded_executor, request.shard.kind, Exchange(self.group))
        options: Any = {"spec": request.spec, "make_executor": make_executor, "workspace": self.workspace}
        made = Plan(decide_for, self.device, self.score_bytes, self.check, **options)
        if made._decision.falls_back("scores"):
            warnings.warn(
                "mla-dispatch is using the torch FP8 indexer, which is many times slower than a paged MQA kernel and "
                f"turns CUDA graphs off (plan.cudagraph is False), because:\n{made._decision.reasons('scores')}",
                FallbackWarning,
                stacklevel=3,
            )
        return made

    def _unusable_backends(self) -> frozenset[str]:
        """Those that cannot be chosen, so that their libraries need not be imported."""
        matrix = load_matrix(self.request.matrix)
        sm = read_gpu(self.device.index).sm if self.device.type == "cuda" else None
        possible = {rule.backend for rule in matrix.listed(sm)}
        return frozenset({*VENDORS} - possible | {*self.request.options.disabled})


def _workspace_of(other: Plan, device: torch.device) -> Workspace:
    if not isinstance(other, Plan) or other.device != device:
        found = f"one on {other.device}" if isinstance(other, Plan) else type(other).__name__
        raise ConfigError(f"share_workspace must be a plan on {device}, got {found}")
    return other._workspace


def _flag(name: str, value: object) -> bool:
    if getattr(value, "ndim", 0) or value not in (True, False):
        raise ConfigError(f"{name} must be True or False, got {value!r}")
    return bool(value)
