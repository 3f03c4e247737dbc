"""Into how many parts attention splits a row so as to fill the GPU, and how merge.cu is launched on them."""

import math
from typing import NamedTuple

from mla_dispatch.kernels.cuda.build import Program
from mla_dispatch.kernels.cuda.tiles import Tiling

# One part, as parts.cuh lays it out.
VALUE_BYTES = 1024
PART_BYTES = VALUE_BYTES + 32

MOST_SPLITS = 32
# Costs, as the number of keys that take a block as long.
SHARE_KEYS = 64
MERGE_KEYS = 32
MERGE_KEYS_PER_HEAD = 3

ROW_CHUNKS = 64
MOST_PARTS_EACH = 8
# The merge uses no shared memory. Asking for some keeps its blocks from crowding onto the first SMs that fall idle.
SMALL_MERGE = Program("merge", 64, 48 * 1024, ())
LARGE_MERGE = Program("merge", 256, 48 * 1024, ())
MERGES = SMALL_MERGE, LARGE_MERGE


class Merge(NamedTuple):
    program: Program
    blocks: int
    lanes: int  # the threads that share the parts of one chunk of a row


def count_splits(tokens: int, heads: int, topk: int, tiling: Tiling, resident: int) -> int:
    """The count with which `resident` blocks at a time finish soonest."""
    groups, tiles = tiling.groups(tokens, heads), -(-topk // tiling.keys)
    merge_keys = MERGE_KEYS + MERGE_KEYS_PER_HEAD * min(heads, tiling.heads)

    def cost(splits: int) -> float:
        waves, keys = groups * splits / resident, -(-tiles // splits) * tiling.keys
        last_wave = max(waves % 1, tiling.lone_pace) if waves % 1 else 0
        merge = merge_keys * max(1, waves) if splits > 1 else 0
        return (int(waves) + last_wave) * keys + math.ceil(waves) * SHARE_KEYS + merge

    return min(range(1, min(tiles, MOST_SPLITS) + 1), key=cost)


def plan_merge(rows: int, splits: int, sm_count: int) -> Merge:
    lanes = 1 << ((splits - 1) // MOST_PARTS_EACH).bit_length()
    threads = rows * ROW_CHUNKS * lanes
    program = SMALL_MERGE if threads <= 2 * sm_count * SMALL_MERGE.threads else LARGE_MERGE
    return Merge(program, -(-threads // program.threads), lanes)
