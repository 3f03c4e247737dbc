"""One compiled form of one of our kernels."""

from typing import Any, NamedTuple

from mla_dispatch.facts import FP8_DS_MLA
from mla_dispatch.problem import Problem
from mla_dispatch.spec import ModelSpec


class Variant(NamedTuple):
    """A host module's `variants(gpu)` gives every tile choice, and takes each branch on a constant at least once."""

    program: Any  # a CUDA or a Triton `Program`
    problem: Problem | None = None  # for which `bind` launches it; None in a module that has no `bind`


def example(
    cache_format: str = FP8_DS_MLA, heads: int = 16, index_heads: int = 64, topk: int = 2048, **options: Any
) -> Problem:
    """`options` are further fields of the spec or of the problem."""
    of_spec = {name: options.pop(name) for name in ModelSpec.__dataclass_fields__ if name in options}
    return Problem(ModelSpec(heads, index_heads, topk, 0.1, **of_spec), cache_format, **options)
