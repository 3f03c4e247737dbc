"""Attention with transposed products, for few heads."""

import math

from mla_dispatch.facts import BF16, FP8_DS_MLA, FP8_V4
from mla_dispatch.kernels.cuda.build import Program
from mla_dispatch.kernels.cuda.common import attention
from mla_dispatch.kernels.variant import Variant
from mla_dispatch.ops.attend import Attend
from mla_dispatch.ops.binding import Binding
from mla_dispatch.probing.environment import Gpu
from mla_dispatch.problem import Problem

KEYS = 64
# format -> the heads of a block -> the most groups of heads for which it beats a larger one.
BLOCK_HEADS = {FP8_DS_MLA: {8: 4, 16: 16, 32: math.inf}, FP8_V4: {8: 4, 16: math.inf}, BF16: {8: 4, 16: math.inf}}
STAGGERED = (
    FP8_DS_MLA,
    16,
)  # the only format and heads that gain by it. They get a fourth stage to hold a tile back in
STATE_BYTES = {FP8_DS_MLA: 7168, FP8_V4: 7168, BF16: 5120}
ARITHMETIC_BOUND_PACE = 0.85


def _program(problem: Problem, heads: int) -> Program:
    layout = problem.kv_layout
    staggered = (layout.name, heads) == STAGGERED
    stages, query_panels = 4 if staggered else 3, problem.spec.head_dim // 64
    # A panel is 128 bytes a head: the weights, and the query that an FP8 block keeps.
    tile_bytes, panels = {
        FP8_DS_MLA: (attention.padded_tile_bytes(problem, KEYS), 4 * stages + query_panels),
        FP8_V4: (attention.padded_tile_bytes(problem, KEYS), 8 * stages + query_panels),
        BF16: (KEYS * layout.row_bytes, stages),
    }[layout.name]
    shared_bytes = stages * tile_bytes + panels * heads * 128 + STATE_BYTES[layout.name]
    defines = attention.cache_defines(problem, BLOCK_HEADS=heads, STAGES=stages, STAGGERED=staggered)
    return Program("sm90/attend_slim.cu", attention.ARGUMENTS, 384, shared_bytes, defines)


def tilings(problem: Problem) -> list[attention.Tiling]:
    """Smallest blocks first, and only those that some batch would take."""
    found: list[attention.Tiling] = []
    layout, num_heads = problem.kv_layout, problem.spec.num_heads
    for heads, most_groups in BLOCK_HEADS[layout.name].items():
        tiling = attention.Tiling(_program(problem, heads), heads, KEYS, persistent=True)
        if num_heads <= heads:
            heavy = heads == 32 or layout.name == FP8_V4
            return [*found, tiling._replace(lone_pace=ARITHMETIC_BOUND_PACE if heavy else attention.MEMORY_BOUND_PACE)]
        if num_heads <= heads * most_groups:
            found.append(tiling._replace(most_groups=most_groups))
    return found


def variants(gpu: Gpu) -> list[Variant]:
    return [Variant(tiling.program, problem) for problem in attention.example_caches() for tiling in tilings(problem)]


def bind(binding: Binding) -> Attend:
    return attention.bind_tilings(binding, *tilings(binding.problem))
