"""Attention on wgmma, for 64 heads a block."""

from mla_dispatch.facts import BF16
from mla_dispatch.kernels.cuda.build import Program
from mla_dispatch.kernels.cuda.common import attention
from mla_dispatch.kernels.variant import Variant
from mla_dispatch.ops.attend import Attend
from mla_dispatch.ops.binding import Binding
from mla_dispatch.probing.environment import Gpu
from mla_dispatch.problem import Problem

HEADS, KEYS = 64, 64


def tiling(problem: Problem) -> attention.Tiling:
    defines = attention.cache_defines(problem, STAGES=2)
    program = Program("sm90/attend_wide.cu", attention.ARGUMENTS, 512, attention.ROOMY_SHARED_MEMORY, defines)
    pace = attention.MEMORY_BOUND_PACE if problem.kv_layout.name == BF16 and problem.spec.num_heads <= HEADS else 1
    return attention.Tiling(program, HEADS, KEYS, pace, persistent=True)


def variants(gpu: Gpu) -> list[Variant]:
    return [Variant(tiling(problem).program, problem) for problem in attention.example_caches()]


def bind(binding: Binding) -> Attend:
    return attention.bind_tilings(binding, tiling(binding.problem))
