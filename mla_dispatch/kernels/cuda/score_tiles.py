"""How scores.cu is built for a problem and a kind of batch."""

from mla_dispatch.kernels.cuda.build import Program
from mla_dispatch.problem import Problem

TILE_KEYS = 64
MOST_GROUP = 4  # tokens that share a tile of keys
UNEVEN = 0  # in place of a group size: the kernel forms groups of up to MOST_GROUP, and any token may start one
LIGHT_TILES_PER_SM = 16
LEAST_BLOCK_TILES = 2  # each block reads the whole query, which one tile does not pay for
STAGES = 2

# Four warpgroups leave a thread 128 registers, which hold the weights of this many tokens x heads.
MOST_WEIGHTS_FOR_FOUR_WARPGROUPS = 128

STAGE_BYTES = 17 * 128  # a warp's 16 keys and their scales
UNIT_BYTES = 16


def group_sizes(next_n: int) -> list[int]:
    """The groups that a request's tokens may be cut into, smallest first. `next_n` is 0 for a ragged batch."""
    even = [size for size in range(1, min(next_n, MOST_GROUP) + 1) if next_n % size == 0]
    return even if next_n in even else [*even, UNEVEN]


def is_light(unit_tiles: int, sm_count: int) -> bool:
    """With so few tiles, reading a large group's queries takes longer than reading the keys again."""
    return unit_tiles <= LIGHT_TILES_PER_SM * sm_count


def score_program(problem: Problem, group_size: int, quantize: bool) -> Program:
    """`quantize` says that the query is bf16."""
    group = MOST_GROUP if group_size == UNEVEN else group_size
    columns = 32 if problem.spec.index_heads <= 32 else 64
    warpgroups = 4 if group * columns <= MOST_WEIGHTS_FOR_FOUR_WARPGROUPS else 3
    threads = 128 * warpgroups
    defines = {
        "HEADS": problem.spec.index_heads,
        "PAGE_SIZE": problem.page_size,
        "QUANTIZE": quantize,
        "GROUP": group,
        "WHOLE_GROUPS": group_size != UNEVEN,
        "WARPGROUPS": warpgroups,
        "STAGES": STAGES,
    }
    queries, rings = group * columns * problem.index_layout.row_bytes, threads // 32 * STAGES * STAGE_BYTES
    shared_bytes = queries + rings + threads * UNIT_BYTES + 128
    return Program("scores", threads, shared_bytes, tuple(defines.items()), architecture_specific=True)
