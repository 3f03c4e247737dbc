"""The kernel that attend_wide.py launches for an FP8 cache."""

from mla_dispatch.facts import FP8_DS_MLA, FP8_V4
from mla_dispatch.kernels.cuda.common import attention
from mla_dispatch.kernels.cuda.sm90 import attend_wide
from mla_dispatch.kernels.variant import Variant
from mla_dispatch.probing.environment import Gpu


def variants(gpu: Gpu) -> list[Variant]:
    return [Variant(attend_wide.tiling(problem).program) for problem in attention.example_caches(FP8_DS_MLA, FP8_V4)]
