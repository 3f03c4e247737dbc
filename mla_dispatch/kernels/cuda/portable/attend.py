"""Attention on mma.sync, for 16 heads a block."""

from mla_dispatch.facts import BF16, FP8_DS_MLA
from mla_dispatch.kernels.cuda.build import Program
from mla_dispatch.kernels.cuda.common import attention
from mla_dispatch.kernels.cuda.launch import FIRST_SM
from mla_dispatch.kernels.variant import Variant
from mla_dispatch.ops.attend import Attend
from mla_dispatch.ops.binding import Binding
from mla_dispatch.probing.environment import Gpu
from mla_dispatch.problem import Problem

HEADS, KEYS = 16, 32
# (roomy, format) -> (tiles in shared memory, blocks an SM). A third block on SM90 would spill registers.
PIPELINES = {(True, FP8_DS_MLA): (3, 2), (True, BF16): (2, 2), (False, FP8_DS_MLA): (4, 1), (False, BF16): (2, 1)}


def tiling(problem: Problem, gpu: Gpu) -> attention.Tiling:
    stages, blocks = PIPELINES[gpu.shared_memory >= attention.ROOMY_SHARED_MEMORY, problem.kv_layout.name]
    partial_logits = 4 * HEADS * KEYS * 4
    shared_bytes = stages * attention.padded_tile_bytes(problem, KEYS) + partial_logits + 64
    defines = attention.cache_defines(problem, STAGES=stages, BLOCKS_PER_SM=blocks)
    program = Program("portable/attend.cu", attention.ARGUMENTS, 128, shared_bytes, defines)
    return attention.Tiling(program, HEADS, KEYS, attention.MEMORY_BOUND_PACE if problem.spec.num_heads <= HEADS else 1)


def variants(gpu: Gpu) -> list[Variant]:
    problems = attention.example_caches(FP8_DS_MLA, BF16) if gpu.sm >= FIRST_SM else []
    return [Variant(tiling(problem, gpu).program, problem) for problem in problems]


def bind(binding: Binding) -> Attend:
    assert binding.gpu is not None
    return attention.bind_tilings(binding, tiling(binding.problem, binding.gpu))
