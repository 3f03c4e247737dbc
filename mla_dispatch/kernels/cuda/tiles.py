"""How each CUDA kernel is built and split, for a problem and a GPU."""

from collections.abc import Mapping
from typing import NamedTuple

from mla_dispatch.kernels.cuda.build import Program
from mla_dispatch.problem import Problem

ROOMY_SHARED_MEMORY = 227 * 1024  # SM90, SM100 and SM103. SM120 and SM121 have 99 KiB.

# (roomy, FP8) -> (tiles in shared memory, blocks an SM). A third block on SM90 would spill registers.
ATTEND_PIPELINES = {(True, True): (3, 2), (True, False): (2, 2), (False, True): (4, 1), (False, False): (2, 1)}
SLIM_HEADS = (8, 16)
SLIM_STAGES = 2  # so that two blocks fit an SM, which beats one with four

TOP_K_BINS = 4096
TOP_K_THREADS = 512
TOP_K_LEAST_STRETCH = 4096  # positions; a shorter one does not pay for its block


class Tiling(NamedTuple):
    """An attention kernel, with the heads of one block and the keys of one tile that its source fixes."""

    program: Program
    heads: int
    keys: int


def _cache_defines(problem: Problem) -> dict[str, int]:
    layout = problem.kv_layout
    return {
        "FP8": layout.quantized,
        "ROPE": layout.rope_dim > 0,
        "PAGE_SIZE": problem.page_size,
        "ROW_BYTES": problem.row_bytes,
        "ROPE_OFFSET": layout.rope_offset,
    }


def _tile_bytes(problem: Problem, keys: int) -> int:
    return keys * (problem.kv_layout.row_bytes | 16)


def attend_tiling(problem: Problem, shared_memory: int) -> Tiling:
    heads, keys = 16, 32
    stages, blocks = ATTEND_PIPELINES[shared_memory >= ROOMY_SHARED_MEMORY, problem.kv_layout.quantized]
    partial_logits = 4 * heads * keys * 4
    shared_bytes = stages * _tile_bytes(problem, keys) + partial_logits + 64
    defines = {**_cache_defines(problem), "STAGES": stages, "BLOCKS_PER_SM": blocks}
    return Tiling(Program("attend", 128, shared_bytes, tuple(defines.items())), heads, keys)


def attend_slim_tiling(problem: Problem) -> Tiling:
    heads, keys = next((heads for heads in SLIM_HEADS if problem.spec.num_heads <= heads), SLIM_HEADS[-1]), 64
    panels = (problem.spec.head_dim // 64 + problem.kv_layout.tiles) * heads * 128
    shared_bytes = SLIM_STAGES * _tile_bytes(problem, keys) + panels + 1024
    defines = tuple({**_cache_defines(problem), "BLOCK_HEADS": heads, "STAGES": SLIM_STAGES}.items())
    return Tiling(Program("attend_slim", 128, shared_bytes, defines, architecture_specific=True), heads, keys)


def attend_wide_tiling(problem: Problem) -> Tiling:
    defines = tuple(_cache_defines(problem).items())
    return Tiling(Program("attend_wide", 384, ROOMY_SHARED_MEMORY, defines, architecture_specific=True), 64, 64)


def top_k_program(problem: Problem) -> Program:
    finalists = -(-(problem.spec.topk + TOP_K_BINS) // TOP_K_THREADS) * TOP_K_THREADS
    defines = {
        "THREADS": TOP_K_THREADS,
        "BLOCKS_PER_SM": 2,
        "TOPK": problem.spec.topk,
        "PAGE_SIZE": problem.page_size,
        "SORTED": problem.deterministic,
    }
    return Program("top_k", TOP_K_THREADS, 2 * 4 * TOP_K_BINS + 8 * finalists + 256, tuple(defines.items()))


def one_block_per_sm(resident: Mapping[int, int], sm_count: int) -> dict[int, int]:
    """The clusters that run at once if no two blocks share an SM."""
    sharing = max(1, resident[1] // sm_count)
    return {size: count // sharing for size, count in resident.items()}


def cluster_size(clusters: int, pieces: int, resident: Mapping[int, int]) -> int:
    """Among the sizes at which all the clusters run at once, the smallest that leaves a block the fewest pieces."""
    sizes = (size for size, count in resident.items() if clusters <= count)
    return min(sizes, key=lambda size: (-(-pieces // size), size), default=1)
