"""Attention on mma.sync, for 8 or 16 heads a block."""

import math

from mla_dispatch.arithmetic import round_up
from mla_dispatch.facts import BF16, FP8_DS_MLA, FP8_V4
from mla_dispatch.kernels.cuda.build import Program
from mla_dispatch.kernels.cuda.common import attention
from mla_dispatch.kernels.variant import Variant, example
from mla_dispatch.ops.attend import Attend
from mla_dispatch.ops.binding import Binding
from mla_dispatch.probing.environment import Gpu
from mla_dispatch.problem import Problem

THREADS = 384
LINE_BYTES = 128
LOGIT_BYTES = 1024  # of a head
STATE_BYTES = 896
STAGES = 2  # a third fits on some GPUs, and is no faster
# The heads of a block -> the most groups of heads for which it beats a larger one.
BLOCK_HEADS = {8: 4, 16: math.inf}
# format -> the keys of a tile, and the bytes of a key's scales in shared memory
TILES = {FP8_DS_MLA: (64, 16), FP8_V4: (64, 16), BF16: (32, 0)}


def tiling(problem: Problem, heads: int) -> attention.Tiling:
    layout = problem.kv_layout
    keys, scale_bytes = TILES[layout.name]
    stage_bytes = keys * (round_up(layout.region_bytes[0] - scale_bytes, LINE_BYTES) + scale_bytes)
    defines = attention.cache_defines(problem, BLOCK_HEADS=heads, STAGES=STAGES)
    shared_bytes = STAGES * stage_bytes + heads * LOGIT_BYTES + STATE_BYTES
    program = Program("portable/attend.cu", attention.ARGUMENTS, THREADS, shared_bytes, defines)
    if problem.spec.num_heads <= heads:
        return attention.Tiling(program, heads, keys, attention.MEMORY_BOUND_PACE)
    return attention.Tiling(program, heads, keys, most_groups=BLOCK_HEADS[heads])


def variants(gpu: Gpu) -> list[Variant]:
    large = [Variant(tiling(problem, 16).program, problem) for problem in attention.example_caches()]
    return [*large, *(Variant(tiling(problem, 8).program, problem) for problem in (example(), example(BF16)))]


def bind(binding: Binding) -> Attend:
    num_heads = binding.problem.spec.num_heads
    sizes = [8] if num_heads <= 8 else [heads for heads, groups in BLOCK_HEADS.items() if num_heads <= heads * groups]
    return attention.bind_tilings(binding, *(tiling(binding.problem, heads) for heads in sizes))
