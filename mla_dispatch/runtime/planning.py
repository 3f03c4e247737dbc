"""`mla_dispatch.plan`: probe, decide, try, bind."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from mla_dispatch.errors import ConfigError, FallbackWarning, require_positive_int
from mla_dispatch.matrix.decision import Decision
from mla_dispatch.matrix.loading import load_matrix
from mla_dispatch.matrix.names import OPS, VENDORS
from mla_dispatch.matrix.options import Options
from mla_dispatch.probing.environment import Environment
from mla_dispatch.probing.gpu import read_gpu, resolve_device
from mla_dispatch.probing.machine import probe_without
from mla_dispatch.problem import CacheTraits
from mla_dispatch.runtime.deciding import Request, decide_request, require_served
from mla_dispatch.runtime.plan import Plan
from mla_dispatch.runtime.ranks import failing_together, plan_together
from mla_dispatch.runtime.trial import decide_by_trial
from mla_dispatch.spec import ModelSpec

SCORE_BYTES = 128 << 20


def plan(
    spec: ModelSpec,
    kv_cache_dtype: str | torch.dtype = "auto",
    *,
    device: torch.device | str | int | None = None,
    page_size: int = 64,
    max_tokens: int = 256,
    max_context: int = 131072,
    index_cache_dtype: str | torch.dtype = "fp8",
    backends: Mapping[str, str] | None = None,
    disable: Iterable[str] | None = (),
    deterministic: bool = False,
    strict: bool = False,
    score_bytes: int = SCORE_BYTES,
    matrix: str | os.PathLike[str] | None = None,
    environment: Environment | None = None,
    group: Any = None,
    check: bool = False,
) -> Plan:
    """Chooses a kernel for every op. docs/api.md describes the options."""
    with failing_together(group):
        require_positive_int("score_bytes", score_bytes)
        for name, switch in (("deterministic", deterministic), ("strict", strict), ("check", check)):
            if switch not in (True, False):
                raise ConfigError(f"{name} must be True or False, got {switch!r}")
        if not isinstance(environment, Environment | None):
            raise ConfigError(
                f"environment must come from md.probe or Environment.from_json, got {type(environment).__name__}"
            )
        request = Request(
            spec,
            Options.from_arguments(backends, disable, bool(strict)),
            kv_cache_dtype,
            index_cache_dtype,
            page_size,
            max_tokens,
            max_context,
            bool(deterministic),
            matrix,
        )
        resolved = resolve_device(device)

    def plan_here(request: Request) -> Plan:
        made = Plan(_decider(request, resolved, environment), resolved, score_bytes, bool(check))
        _warn_of_fallback(made._decision)
        return made

    return plan_here(request) if group is None else plan_together(group, request, plan_here)


def _decider(request: Request, device: torch.device, given: Environment | None) -> Callable[[CacheTraits], Decision]:
    environment = given or probe_without(device, _unusable(request, device))

    def decide(traits: CacheTraits) -> Decision:
        def decide_in(environment: Environment) -> Decision:
            return require_served(decide_request(request, environment, traits))

        if device.type != "cuda":
            return decide_in(environment)
        return decide_by_trial(decide_in, environment, device, remember=given is None)

    return decide


def _unusable(request: Request, device: torch.device) -> frozenset[str]:
    """Backends that cannot be chosen, so that their libraries need not be imported."""
    matrix, sm = load_matrix(request.matrix), read_gpu(device.index).sm if device.type == "cuda" else None
    rules = [rule for op in OPS for rule in matrix.rules(op)]
    possible = {rule.backend for rule in rules if ((rule.portable or sm in rule.sm) if sm else rule.cpu != "never")}
    return frozenset({*VENDORS} - possible | {*request.options.disabled})


def _warn_of_fallback(decision: Decision) -> None:
    if decision.falls_back("scores"):
        warnings.warn(
            "mla-dispatch is using the torch FP8 indexer, which is many times slower than a paged MQA kernel and "
            f"turns CUDA graphs off (plan.cudagraph is False), because:\n{decision.reasons('scores')}",
            FallbackWarning,
            stacklevel=4,
        )
