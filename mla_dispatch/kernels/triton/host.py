"""What the hosts of several kernels share: the card that tiles are chosen for, and tensors as arguments."""

from typing import Any, NamedTuple

from torch import Tensor

from mla_dispatch.inputs.batch import Batch
from mla_dispatch.probing.environment import Gpu

LARGE_SHARED_MEMORY = 200 << 10  # SM90 and SM100 have 227 KiB, SM80 163, and the others 99
LEAST_DOT_SIZE = 16
INTERPRETER_SM_COUNT = 2

# A Batch in a signature. `token_map` is read only when `next_n` is 0.
BATCH = """
    table:*i32 table_stride:i64 page_step:i64 seq_lens:*i32 length_step:i64 token_map:*i32 map_stride:i64
    next_n:i32 width:i32
"""


class Tile(NamedTuple):
    keys: int
    warps: int
    stages: int
    blocks_per_sm: int


INTERPRETER_TILE = Tile(256, 4, 1, 2)  # the interpreter pays for each operation, whatever its size


def sm_count(gpu: Gpu | None) -> int:
    return INTERPRETER_SM_COUNT if gpu is None else gpu.sm_count


def row_stride(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.stride(0)


def page_bytes(cache: Tensor | None) -> int:
    """From one page to the next."""
    return 0 if cache is None or cache.shape[0] < 2 else cache.stride(0) * cache.element_size()


def slot_count(cache: Tensor | None) -> int:
    return 0 if cache is None else cache.shape[0] * cache.shape[1]


def batch_arguments(batch: Batch, width: int) -> dict[str, Any]:
    table_stride, page_step = batch.block_table.stride()
    return {
        "table": batch.block_table,
        "table_stride": table_stride,
        "page_step": page_step,
        "seq_lens": batch.seq_lens,
        "length_step": batch.seq_lens.stride(0),
        "token_map": batch.token_map,
        "map_stride": row_stride(batch.token_map),
        "next_n": batch.next_n,
        "width": width,
    }
