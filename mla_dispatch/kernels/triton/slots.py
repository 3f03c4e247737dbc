"""Prepares selected slots for vendor kernels, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def _load_slots(row_ptr, columns, capacity, TOPK: tl.constexpr):  # type: ignore[no-untyped-def]
    slots = tl.load(row_ptr + columns, mask=columns < TOPK, other=-1)
    return slots, (slots >= 0) & (slots < capacity)


@triton.jit(do_not_specialize=["capacity"])
def clean_kernel(slots_ptr, out_ptr, capacity, TOPK: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slots, valid = _load_slots(slots_ptr + row * TOPK, columns, capacity, TOPK)
    tl.store(out_ptr + row * WIDTH + columns, tl.where(valid, slots, -1), mask=columns < WIDTH)


def clean_slots(slots: Tensor, capacity: int, width: int) -> Tensor:
    """Rows of `width` in which whatever is not one of the cache's `capacity` slots is -1."""
    tokens, topk = slots.shape
    out = slots.new_empty((tokens, width))
    clean_kernel[tokens, triton.cdiv(width, BLOCK)](slots, out, capacity, topk, width, BLOCK)
    return out


@triton.jit
def _nan_bytes(row, columns):  # type: ignore[no-untyped-def]
    """Of an fp8_ds_mla row: the e4m3 NaNs, and the top byte of each scale that is NaN, infinite or nearly so."""
    return ((row & 0x7F) == 0x7F) & ((columns < 512) | ((columns < 528) & (columns % 4 == 3)))


@triton.jit(do_not_specialize=["capacity"])
def pack_kernel(  # type: ignore[no-untyped-def]
    slots_ptr,
    out_ptr,
    counts_ptr,
    lengths_ptr,
    kv_ptr,
    saved_ptr,
    capacity,
    TOPK: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GUARD: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    count = 0
    for first in range(0, WIDTH, BLOCK):
        columns = first + lanes
        slots, valid = _load_slots(slots_ptr + row * TOPK, columns, capacity, TOPK)
        rank = count + tl.cumsum(valid.to(tl.int32), 0)
        count += tl.sum(valid.to(tl.int32), 0)
        # Valid slots fill the row from the front and the others from the back, so no two meet.
        target = tl.where(valid, rank - 1, WIDTH - 1 - (columns - rank))
        filler = tl.where(target == 0, -1 if GUARD else 0, -1)
        tl.store(out_ptr + row * WIDTH + target, tl.where(valid, slots, filler), mask=columns < WIDTH)
    tl.store(counts_ptr + row, count)
    tl.store(lengths_ptr + row, count if GUARD else tl.maximum(count, 1))
    if GUARD:  # noqa: SIM102 (known when it is compiled)
        if row == 0:
            first_row = tl.load(kv_ptr + lanes, mask=lanes < 528, other=0)
            tl.store(saved_ptr + lanes, first_row)
            tl.store(kv_ptr + lanes, tl.zeros_like(first_row), mask=_nan_bytes(first_row, lanes))


@triton.jit
def finish_kernel(  # type: ignore[no-untyped-def]
    out_ptr,
    lse_ptr,
    counts_ptr,
    kv_ptr,
    saved_ptr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    GUARD: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    empty = tl.load(counts_ptr + row) == 0
    if empty:
        for head in range(HEADS):
            tl.store(out_ptr + (row * HEADS + head) * DIM + lanes, 0.0, mask=lanes < DIM)
    if lse_ptr is not None:
        lse = tl.load(lse_ptr + row * HEADS + lanes, mask=lanes < HEADS)
        tl.store(lse_ptr + row * HEADS + lanes, tl.where(empty, -float("inf"), lse * LN_2), mask=lanes < HEADS)
    if GUARD:  # noqa: SIM102 (known when it is compiled)
        if row == 0:
            saved = tl.load(saved_ptr + lanes)
            tl.store(kv_ptr + lanes, saved, mask=_nan_bytes(saved, lanes))


def pack(kv: Tensor, slots: Tensor, width: int, guard: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The twin of `pack` in backends/packing.py."""
    tokens, topk = slots.shape
    packed, counts, lengths = slots.new_empty((tokens, width)), slots.new_empty(tokens), slots.new_empty(tokens)
    saved, capacity = kv.new_empty(BLOCK), kv.shape[0] * kv.shape[1]
    pack_kernel[tokens,](slots, packed, counts, lengths, kv, saved, capacity, topk, width, BLOCK, guard)
    return packed, counts, lengths, saved


def finish(kv: Tensor, out: Tensor, lse: Tensor | None, counts: Tensor, saved: Tensor, guard: bool) -> None:
    """The twin of `finish` in backends/packing.py."""
    finish_kernel[len(out),](out, lse, counts, kv, saved, *out.shape[1:], BLOCK, guard)
