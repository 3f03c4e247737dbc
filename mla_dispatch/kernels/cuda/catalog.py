"""Every form of the CUDA kernels that a GPU can select, for cross-compiling."""

from collections.abc import Iterator
from functools import partial

from mla_dispatch.formats import CACHE_FORMATS, FP8_DS_MLA
from mla_dispatch.kernels.cuda import tiles
from mla_dispatch.kernels.cuda.build import Program, compile_program
from mla_dispatch.kernels.cuda.score_tiles import MOST_GROUP, score_program
from mla_dispatch.kernels.cuda.splits import SMALL_MERGE
from mla_dispatch.kernels.variant import Variant
from mla_dispatch.problem import Problem
from mla_dispatch.spec import ModelSpec

FIRST_SM_WITH_CLUSTERS = 90
WGMMA_SM = 90


def _programs(sm: int, shared_memory: int) -> Iterator[tuple[str, Program]]:
    yield "parts", SMALL_MERGE
    for cache_format in CACHE_FORMATS:
        for rope_dim in (64, 0):
            problem = Problem(ModelSpec(32, 64, 2048, 1.0, rope_dim=rope_dim), cache_format)
            yield f"{cache_format}-rope{rope_dim}", tiles.attend_tiling(problem, shared_memory).program
            if sm == WGMMA_SM:
                yield f"{cache_format}-rope{rope_dim}", tiles.attend_wide_tiling(problem).program
                for tiling in tiles.attend_slim_tilings(problem):
                    yield f"{cache_format}-heads{tiling.heads}-rope{rope_dim}", tiling.program
    if sm == WGMMA_SM:
        for heads, page_size, quantize in ((64, 64, True), (24, 48, False)):
            problem = Problem(ModelSpec(16, heads, 2048, 1.0), FP8_DS_MLA, page_size=page_size)
            for group in range(MOST_GROUP + 1):
                yield f"heads{heads}-group{group}", score_program(problem, group, quantize)
    for topk, deterministic in ((2048, False), (tiles.TOP_K_BINS, True)):
        problem = Problem(ModelSpec(16, 64, topk, 1.0), FP8_DS_MLA, deterministic=deterministic)
        yield f"top{topk}{'-sorted' * deterministic}", tiles.top_k_program(problem)


def _compile(program: Program, sm: int) -> int:
    compile_program(program, sm)
    return program.shared_bytes  # each kernel asserts, as it compiles, that this is enough


def variants(sm: int, shared_memory: int) -> list[Variant]:
    if sm < FIRST_SM_WITH_CLUSTERS:
        return []
    return [
        Variant(f"cuda.{program.name}", name, partial(_compile, program, sm))
        for name, program in _programs(sm, shared_memory)
    ]
