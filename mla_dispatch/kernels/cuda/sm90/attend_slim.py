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
STAGES = 3  # a fourth fits beside 16 heads, and is slower
# format -> the heads of a block -> the most groups of heads for which it beats a larger one.
BLOCK_HEADS = {FP8_DS_MLA: {8: 4, 16: 16, 32: math.inf}, FP8_V4: {8: 4, 16: math.inf}, BF16: {8: 4, 16: math.inf}}
ARITHMETIC_BOUND_PACE = 0.85


def tilings(problem: Problem) -> list[attention.Tiling]:
    """Smallest blocks first, and only those that some batch would take."""
    found: list[attention.Tiling] = []
    layout, num_heads = problem.kv_layout, problem.spec.num_heads
    # A panel is 128 bytes a head: the weights, and the query that an FP8 block keeps.
    tile_bytes, panels = {
        FP8_DS_MLA: (attention.padded_tile_bytes(problem, KEYS), 4 * STAGES + problem.spec.head_dim // 64),
        FP8_V4: (attention.padded_tile_bytes(problem, KEYS), 8 * STAGES + problem.spec.head_dim // 64),
        BF16: (KEYS * layout.row_bytes, STAGES),
    }[layout.name]
    for heads, most_groups in BLOCK_HEADS[layout.name].items():
        shared_bytes = STAGES * tile_bytes + panels * heads * 128 + 4096
        defines = attention.cache_defines(problem, BLOCK_HEADS=heads, STAGES=STAGES)
        program = Program("sm90/attend_slim.cu", attention.ARGUMENTS, 384, shared_bytes, defines)
        tiling = attention.Tiling(program, heads, KEYS, persistent=True)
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
