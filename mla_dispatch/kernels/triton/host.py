"""What the hosts of several kernels share: the card that tiles are chosen for, and tensors as arguments."""

from typing import Any, NamedTuple

from torch import Tensor

from mla_dispatch.facts import BF16, FP8_DS_MLA, FP8_V4
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.picking import Picking, Visibility
from mla_dispatch.probing.environment import Gpu
from mla_dispatch.problem import Problem

LARGE_SHARED_MEMORY = 200 << 10  # SM90 and SM100 have 227 KiB, SM80 163, and the others 99
LEAST_DOT_SIZE = 16
INTERPRETER_SM_COUNT = 2


class Tile(NamedTuple):
    keys: int
    warps: int
    stages: int
    blocks_per_sm: int


INTERPRETER_TILE = Tile(256, 4, 1, 2)  # the interpreter pays for each operation, whatever its size


class BatchView(NamedTuple):
    table: Any
    table_stride: Any
    page_step: Any
    pages: Any  # in a row of the table
    seq_lens: Any
    length_step: Any
    token_map: Any  # read only when `next_n` is 0
    map_stride: Any
    next_n: Any
    most_seen: Any  # read only when `capped`
    capped: Any


class Pool(NamedTuple):
    """Pages of any size. `common.split_slot` divides by that size with `reciprocal` and `shift`."""

    start: Any
    stride: Any
    slots: Any
    page_size: Any
    reciprocal: Any
    shift: Any


class Integers(NamedTuple):
    """A tensor of int32 or of int64, so that one binary reads both."""

    start: Any
    words: Any  # 1 or 2


NO_POOL = Pool(None, 0, 0, 1, 1 << 31, 0)

# The tuples that a signature may name.
TUPLES: dict[str, tuple[Any, ...]] = {
    "batch": BatchView("*i32", "i64", "i64", "i32", "*i32", "i64", "*i32", "i64", "i32", "*i32", "i32"),
    "pool": Pool("*u8/16", "i64/16", "i32", "i32", "u32", "u32"),
    "loose_pool": Pool("*u8", "i64", "i32", "i32", "u32", "u32"),
    "integers": Integers("*i32", "i32"),
    "visibility": Visibility._make(["i32"] * len(Visibility._fields)),
    "picking": Picking._make("visibility" if name == "visibility" else "i32" for name in Picking._fields),
}


def sm_count(gpu: Gpu | None) -> int:
    return INTERPRETER_SM_COUNT if gpu is None else gpu.sm_count


def row_constants(problem: Problem) -> dict[str, int]:
    """Whether the latent is e4m3, whether its scales lie in the page's footer, and the bytes from row to row."""
    fp8, footer = {BF16: (False, False), FP8_DS_MLA: (True, False), FP8_V4: (True, True)}[problem.cache_format]
    row_bytes = problem.row_bytes - sum(problem.kv_layout.region_bytes[1:])
    return {"ROW_BYTES": row_bytes, "FP8": fp8, "FOOTER": footer}


def row_stride(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.stride(0)


def pool(cache: Tensor | None) -> Pool:
    if cache is None:
        return NO_POOL
    pages, page_size, _ = cache.shape
    stride, shift = cache.stride(0) * cache.element_size() * (pages > 1), (page_size - 1).bit_length()
    return Pool(cache, stride, pages * page_size, page_size, ((1 << 31 + shift) - 1) // page_size + 1, shift)


def integers(tensor: Tensor) -> Integers:
    return Integers(tensor, tensor.element_size() // 4)


def batch_view(batch: Batch) -> BatchView:
    table, lengths, token_map, most_seen = batch.block_table, batch.seq_lens, batch.token_map, batch.most_seen
    table_stride, page_step = table.stride()
    tokens = token_map, row_stride(token_map), batch.next_n, most_seen, int(most_seen is not None)
    return BatchView(table, table_stride, page_step, table.shape[1], lengths, lengths.stride(0), *tokens)
