"""How each CUDA kernel is built and split, for a problem and a GPU."""

from collections.abc import Mapping

from mla_dispatch.kernels.cuda.build import Program
from mla_dispatch.problem import Problem

ROOMY_SHARED_MEMORY = 227 * 1024  # SM90, SM100 and SM103. SM120 and SM121 have 99 KiB.

# Kernel -> (heads a block, keys a tile)
ATTEND_TILES = {"attend": (16, 32), "attend_wide": (64, 64), "attend_slim": (16, 64)}

# (roomy, FP8) -> (tiles in shared memory, blocks an SM)
ATTEND_PIPELINES = {(True, True): (3, 3), (True, False): (2, 2), (False, True): (4, 1), (False, False): (2, 1)}

TOP_K_BINS = 4096
TOP_K_THREADS = 512
TOP_K_LEAST_STRETCH = 4096  # positions; a shorter one does not pay for its block


def _cache_defines(problem: Problem) -> dict[str, int]:
    layout = problem.kv_layout
    return {
        "FP8": layout.quantized,
        "ROPE": layout.rope_dim > 0,
        "PAGE_SIZE": problem.page_size,
        "ROW_BYTES": problem.row_bytes,
        "ROPE_OFFSET": layout.rope_offset,
    }


def attend_program(problem: Problem, shared_memory: int) -> Program:
    heads, keys = ATTEND_TILES["attend"]
    stages, blocks = ATTEND_PIPELINES[shared_memory >= ROOMY_SHARED_MEMORY, problem.kv_layout.quantized]
    tiles = stages * keys * (problem.kv_layout.row_bytes | 16)
    partial_logits = 4 * heads * keys * 4
    defines = {**_cache_defines(problem), "STAGES": stages, "BLOCKS_PER_SM": blocks, "BITS": 0, "BULK": 0}
    return Program("attend", 128, tiles + partial_logits + 64, tuple(defines.items()))


def attend_slim_program(problem: Problem, heads: int, stages: int = 2) -> Program:
    keys = 64
    tiles = stages * keys * (problem.kv_layout.row_bytes | 16)
    panels = (problem.spec.head_dim // 64 + problem.kv_layout.tiles) * heads * 128
    defines = {**_cache_defines(problem), "BLOCK_HEADS": heads, "STAGES": stages, "BITS": 0, "NOFENCE": 0}
    return Program("attend_slim", 128, tiles + panels + 1024, tuple(defines.items()), architecture_specific=True)


def attend_wide_program(problem: Problem) -> Program:
    defines = {**_cache_defines(problem), "ROLL": 0, "LATE": 0, "RA": 192, "RB": 160}
    return Program("attend_wide", 384, ROOMY_SHARED_MEMORY, tuple(defines.items()), architecture_specific=True)


def top_k_program(problem: Problem, threads: int = TOP_K_THREADS) -> Program:
    finalists = -(-(problem.spec.topk + TOP_K_BINS) // threads) * threads
    defines = {
        "THREADS": threads,
        "BLOCKS_PER_SM": 1024 // threads,
        "TOPK": problem.spec.topk,
        "PAGE_SIZE": problem.page_size,
        "SORTED": problem.deterministic,
    }
    return Program("top_k", threads, 2 * 4 * TOP_K_BINS + 8 * finalists + 256, tuple(defines.items()))


def cluster_size(clusters: int, pieces: int, resident: Mapping[int, int]) -> int:
    """Among the sizes at which all the clusters run at once, the smallest that leaves a block the fewest pieces."""
    sizes = (size for size, count in resident.items() if clusters <= count)
    return min(sizes, key=lambda size: (-(-pieces // size), size), default=1)
