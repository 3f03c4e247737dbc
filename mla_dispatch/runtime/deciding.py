"""From the arguments of `plan` to a decision. The library and the doctor both come through here."""

import os
from dataclasses import dataclass, replace

from mla_dispatch.errors import NoKernelError
from mla_dispatch.matrix.cache_formats import resolve_cache_format, resolve_index_format
from mla_dispatch.matrix.decide import decide
from mla_dispatch.matrix.decision import Decision
from mla_dispatch.matrix.explain import describe_problem
from mla_dispatch.matrix.loading import load_matrix
from mla_dispatch.matrix.options import Options, Tuning
from mla_dispatch.probing.environment import Environment
from mla_dispatch.problem import CacheTraits, Problem
from mla_dispatch.runtime.tuning import load_tuning
from mla_dispatch.spec import ModelSpec


@dataclass(frozen=True)
class Request:
    """What the caller asked for, before any of it is resolved."""

    spec: ModelSpec
    options: Options
    kv_cache_dtype: object = "auto"
    index_cache_dtype: object = "fp8"
    page_size: int = 64
    max_tokens: int = 256
    max_context: int = 131072
    deterministic: bool = False
    matrix: str | os.PathLike[str] | None = None
    stored_tuning: bool = True  # whether to use what `mla-dispatch tune` saved, if the options bring no tuning


def decide_request(request: Request, environment: Environment, traits: CacheTraits | None = None) -> Decision:
    """Launches nothing, and does not raise for an op that no kernel serves."""
    matrix = load_matrix(request.matrix)
    sm = environment.gpu.sm if environment.gpu else None
    problem = Problem(
        spec=request.spec,
        cache_format=resolve_cache_format(matrix, request.kv_cache_dtype, sm)[0],
        index_format=resolve_index_format(matrix, request.index_cache_dtype),
        page_size=request.page_size,
        max_tokens=request.max_tokens,
        max_context=request.max_context,
        deterministic=request.deterministic,
    )
    problem = replace(problem, traits=traits or problem.traits)
    options = replace(request.options, tuning=tuning_for(request, environment, problem))
    facts = problem.facts()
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
