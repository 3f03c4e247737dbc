"""How each CUDA kernel is built and split, for a problem and a GPU."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from mla_dispatch.kernels.cuda.build import Program
from mla_dispatch.problem import Problem

ROOMY_SHARED_MEMORY = 227 * 1024  # SM90, SM100 and SM103. SM120 and SM121 have 99 KiB.

# (roomy, FP8) -> (tiles in shared memory, blocks an SM). A third block on SM90 would spill registers.
ATTEND_PIPELINES = {(True, True): (3, 2), (True, False): (2, 2), (False, True): (4, 1), (False, False): (2, 1)}
# FP8 -> the heads of a block -> the most groups of heads for which it beats a larger one.
SLIM_HEADS = {True: {8: 4, 16: 16, 32: math.inf}, False: {8: 4, 16: math.inf}}
SLIM_STAGES = 3  # a fourth fits beside 16 heads, and is slower

# Tiling.lone_pace where a token is one group of heads. With several groups, arithmetic bounds a block, and it is 1.
MEMORY_BOUND_PACE = 0.65
SLIM_32_PACE = 0.85

TOP_K_BINS = 4096
TOP_K_THREADS = 512
TOP_K_LARGEST_CLUSTER = 16
TOP_K_LEAST_STRETCH = 4096  # positions; a shorter one does not pay for its block


class Tiling(NamedTuple):
    """An attention kernel, with the heads of one block and the keys of one tile that its source fixes."""

    program: Program
    heads: int
    keys: int
    lone_pace: float = 1  # a block's time with the GPU's bandwidth to itself, over its time on a full GPU
    persistent: bool = False  # whether a block takes one share after another
    most_groups: float = math.inf  # for a larger batch, the next tiling is taken

    def groups(self, tokens: int, heads: int) -> int:
        return tokens * -(-heads // self.heads)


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
    pace = MEMORY_BOUND_PACE if problem.spec.num_heads <= heads else 1
    return Tiling(Program("attend", 128, shared_bytes, tuple(defines.items())), heads, keys, pace)


def attend_slim_tilings(problem: Problem) -> list[Tiling]:
    """Smallest blocks first, and only those that some batch would take."""
    tilings: list[Tiling] = []
    keys, num_heads = 64, problem.spec.num_heads
    layout = problem.kv_layout
    # Of 128 bytes a head: the weights, and the query that an FP8 block keeps.
    panels = SLIM_STAGES * layout.latent_dim // 128 + problem.spec.head_dim // 64 if layout.quantized else SLIM_STAGES
    tile_bytes = _tile_bytes(problem, keys) if layout.quantized else keys * layout.row_bytes
    for heads, most_groups in SLIM_HEADS[layout.quantized].items():
        shared_bytes = SLIM_STAGES * tile_bytes + panels * heads * 128 + 4096
        defines = tuple({**_cache_defines(problem), "BLOCK_HEADS": heads, "STAGES": SLIM_STAGES}.items())
        program = Program("attend_slim", 384, shared_bytes, defines, architecture_specific=True)
        tiling = Tiling(program, heads, keys, persistent=True)
        if num_heads <= heads:
            return [*tilings, tiling._replace(lone_pace=SLIM_32_PACE if heads == 32 else MEMORY_BOUND_PACE)]
        if num_heads <= heads * most_groups:
            tilings.append(tiling._replace(most_groups=most_groups))
    return tilings


def attend_wide_tiling(problem: Problem) -> Tiling:
    defines = tuple(_cache_defines(problem).items())
    program = Program("attend_wide", 384, ROOMY_SHARED_MEMORY, defines, architecture_specific=True)
    memory_bound = problem.spec.num_heads <= 64 and not problem.kv_layout.quantized
    return Tiling(program, 64, 64, MEMORY_BOUND_PACE if memory_bound else 1)


def top_k_program(problem: Problem) -> Program:
    finalists = -(-(problem.spec.topk + TOP_K_BINS) // TOP_K_THREADS) * TOP_K_THREADS
    defines = {
        "THREADS": TOP_K_THREADS,
        "BLOCKS_PER_SM": 2,
        "TOPK": problem.spec.topk,
        "PAGE_SIZE": problem.page_size,
        "SORTED": problem.deterministic,
    }
    shared_bytes = 2 * 4 * TOP_K_BINS + 8 * finalists + 256
    return Program("top_k", TOP_K_THREADS, shared_bytes, tuple(defines.items()), largest_cluster=TOP_K_LARGEST_CLUSTER)


def one_block_per_sm(resident: Mapping[int, int], sm_count: int) -> dict[int, int]:
    """The clusters that run at once if no two blocks share an SM."""
    sharing = max(1, resident[1] // sm_count)
    return {size: count // sharing for size, count in resident.items()}


def cluster_size(clusters: int, pieces: int, resident: Mapping[int, int]) -> int:
    """Among the sizes at which all the clusters run at once, the smallest that leaves a block the fewest pieces."""
    sizes = (size for size, count in resident.items() if clusters <= count)
    return min(sizes, key=lambda size: (-(-pieces // size), size), default=1)
