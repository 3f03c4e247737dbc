"""Prepares selected slots for vendor kernels, and mends their results. backends/packing.py says why."""

import math

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from mla_dispatch.kernels.triton.common import FIRST_SM_WITH_OVERLAP
from mla_dispatch.kernels.triton.launch import Program, program
from mla_dispatch.kernels.variant import Variant
from mla_dispatch.probing.environment import Gpu

BLOCK = tl.constexpr(1024)
LN_2 = tl.constexpr(math.log(2))
LATENT = tl.constexpr(512)
SCALES_END = tl.constexpr(528)
MOST_HEADS = tl.constexpr(128)


@triton.jit
def _await_inputs_only(SM: tl.constexpr) -> None:
    """Does not let the next kernel start early: it is a vendor's, and may read before it waits."""
    if SM >= FIRST_SM_WITH_OVERLAP:
        gdc_wait()


@triton.jit
def _load_slots(row: tl.tensor, columns: tl.tensor, capacity: tl.tensor, TOPK: tl.constexpr) -> tuple[tl.tensor, ...]:
    slots = tl.load(row + columns, mask=columns < TOPK, other=-1)
    return slots, (slots >= 0) & (slots < capacity)


@triton.jit
def _nan_bytes(row: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Of an fp8_ds_mla row: the e4m3 NaNs, and the top byte of each scale that is NaN, infinite or nearly so."""
    return ((row & 0x7F) == 0x7F) & ((columns < LATENT) | ((columns < SCALES_END) & (columns % 4 == 3)))


@triton.jit
def clean_slots(
    given: tl.tensor, out: tl.tensor, capacity: tl.tensor, TOPK: tl.constexpr, WIDTH: tl.constexpr, SM: tl.constexpr
) -> None:
    _await_inputs_only(SM)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slots, valid = _load_slots(given + token * TOPK, columns, capacity, TOPK)
    tl.store(out + token * WIDTH + columns, tl.where(valid, slots, -1), mask=columns < WIDTH)


@triton.jit
def pack_slots(
    given: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    lengths: tl.tensor,
    first_row: tl.tensor,
    saved: tl.tensor,
    capacity: tl.tensor,
    TOPK: tl.constexpr,
    WIDTH: tl.constexpr,
    GUARD: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    _await_inputs_only(SM)
    token, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    count = 0
    for first in range(0, WIDTH, BLOCK):
        columns = first + lanes
        slots, valid = _load_slots(given + token * TOPK, columns, capacity, TOPK)
        rank = count + tl.cumsum(valid.to(tl.int32), 0)
        count += tl.sum(valid.to(tl.int32), 0)
        # Valid slots fill the row from the front and the others from the back, so no two meet.
        target = tl.where(valid, rank - 1, WIDTH - 1 - (columns - rank))
        filler = tl.where(target == 0, -1 if GUARD else 0, -1)
        tl.store(out + token * WIDTH + target, tl.where(valid, slots, filler), mask=columns < WIDTH)
    tl.store(counts + token, count)
    tl.store(lengths + token, tl.maximum(count, 0 if GUARD else 1))
    if GUARD:
        row = tl.load(first_row + lanes, mask=(token == 0) & (lanes < SCALES_END), other=0)
        tl.store(saved + lanes, row, mask=token == 0)
        tl.store(first_row + lanes, tl.zeros_like(row), mask=_nan_bytes(row, lanes))


@triton.jit
def finish_rows(
    out: tl.tensor,
    lse: tl.tensor,
    counts: tl.tensor,
    first_row: tl.tensor,
    saved: tl.tensor,
    heads: tl.tensor,
    lse_heads: tl.tensor,
    GUARD: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    _await_inputs_only(SM)
    token, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    empty = tl.load(counts + token) == 0
    if empty:
        for first in range(0, MOST_HEADS * LATENT, BLOCK):
            zeros = tl.zeros([BLOCK], tl.float32)
            tl.store(out + token * heads * LATENT + first + lanes, zeros, mask=first + lanes < heads * LATENT)
    base_2 = tl.load(lse + token * heads + lanes, mask=lanes < lse_heads)
    tl.store(lse + token * heads + lanes, tl.where(empty, -float("inf"), base_2 * LN_2), mask=lanes < lse_heads)
    if GUARD:
        row = tl.load(saved + lanes, mask=token == 0, other=0)
        tl.store(first_row + lanes, row, mask=_nan_bytes(row, lanes))


def clean_program(topk: int, width: int) -> Program:
    return program(clean_slots, "given:*i32 out:*i32/16 capacity:i32", TOPK=topk, WIDTH=width)


def pack_program(topk: int, width: int, guard: bool) -> Program:
    signature = "given:*i32 out:*i32 counts:*i32 lengths:*i32 first_row:*u8 saved:*u8 capacity:i32"
    return program(pack_slots, signature, TOPK=topk, WIDTH=width, GUARD=guard)


def finish_program(guard: bool) -> Program:
    signature = "out:*bf16/16 lse:*fp32 counts:*i32 first_row:*u8 saved:*u8 heads:i32 lse_heads:i32"
    return program(finish_rows, signature, GUARD=guard)


def variants(gpu: Gpu) -> list[Variant]:
    guarded = [found for guard in (True, False) for found in (pack_program(2048, 2048, guard), finish_program(guard))]
    return [Variant(found) for found in (clean_program(2048, 2048), *guarded)]
