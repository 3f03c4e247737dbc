"""How much cache a model needs on one rank, and how many requests fit."""

from dataclasses import dataclass, replace
from fractions import Fraction
from math import ceil

from mla_dispatch.arithmetic import ceil_div, round_up
from mla_dispatch.cli.doctor.question import Question
from mla_dispatch.probing.environment import Environment
from mla_dispatch.runtime.planner import Request, problem_for


@dataclass(frozen=True)
class Memory:
    layers: int
    bytes_per_token: int  # of the caches that grow with the context
    bytes_per_request: int  # at max_context, in whole pages, windows included
    available_bytes: int | None  # --memory, else all of the GPU's
    requests: int | None  # that fit in those


def cache_memory(question: Question, request: Request, environment: Environment) -> Memory | None:
    """None if the model's layers were not counted."""
    per_token, per_request = Fraction(0), 0
    for kind in question.kinds:
        problem = problem_for(replace(request, spec=kind.spec), environment)
        row_bytes = Fraction(kind.kv_pools * problem.row_bytes if kind.spec.topk else 0)
        row_bytes += Fraction(kind.index_pools * problem.index_layout.row_bytes, problem.tokens_per_key)
        per_token += row_bytes / problem.tokens_per_row
        rows = round_up(ceil_div(problem.max_context, problem.tokens_per_row), problem.page_size)
        window_rows = len(kind.layers) * round_up(kind.spec.window, problem.page_size)
        per_request += ceil(rows * row_bytes) + window_rows * problem.row_bytes
    if not per_request:
        return None
    available = question.memory or (environment.gpu and environment.gpu.memory) or None
    layers = sum(len(kind.layers) for kind in question.kinds)
    return Memory(layers, ceil(per_token), per_request, available, available and available // per_request)
