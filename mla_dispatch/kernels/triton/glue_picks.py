"""The kernels of `TritonGlue` that work on scores and picks. Its methods of the same names say what they do."""

import triton
import triton.language as tl

from mla_dispatch.kernels.triton.common import (
    await_inputs,
    compacted,
    dynamic_range,
    locate,
    slots_of_rows,
    visible_rows,
)
from mla_dispatch.kernels.triton.glue_slots import COLUMNS
from mla_dispatch.kernels.triton.host import BatchView
from mla_dispatch.kernels.triton.launch import Program, program
from mla_dispatch.kernels.triton.numerics import INFINITY, ordered
from mla_dispatch.ops import glue
from mla_dispatch.picking import Visibility

NO_KEY = tl.constexpr(glue.NO_KEY)
POSITION_MASK = tl.constexpr(glue.POSITION_MASK)
SCORES = tl.constexpr(4096)  # in a step of `block_maxima`


@triton.jit
def block_maxima(
    scores: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    batch: BatchView,
    visibility: Visibility,
    out: tl.tensor,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    await_inputs(SM)
    token, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)[None, :]
    request, later = locate(batch, tl.program_id(0))
    length = visible_rows(batch, visibility, request, later, width)
    STEP: tl.constexpr = SCORES // LANES
    for first in dynamic_range(tl.program_id(1) * STEP, tl.cdiv(length, SIZE), tl.num_programs(1) * STEP):
        blocks = first + tl.arange(0, STEP)
        at = blocks[:, None] * SIZE + lanes
        best = tl.max(ordered(tl.load(scores + token * stride + at, (lanes < SIZE) & (at < length), -INFINITY)), 1)
        maxima = (best ^ ((best >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
        tl.store(out + token * tl.cdiv(width, SIZE) + blocks, maxima, blocks * SIZE < length)


@triton.jit
def candidate_slots(
    picked: tl.tensor,
    width: tl.tensor,
    candidates: tl.tensor,
    blocks: tl.tensor,
    size: tl.tensor,
    batch: BatchView,
    visibility: Visibility,
    page_size: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    want_positions: tl.tensor,
    SM: tl.constexpr,
) -> None:
    await_inputs(SM)
    token = tl.program_id(0).to(tl.int64)
    request, later = locate(batch, tl.program_id(0))
    length, count = visible_rows(batch, visibility, request, later, batch.pages * page_size), 0
    picked, out, positions = picked + token * width, out + token * width, positions + token * width
    for first in dynamic_range(0, width, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        pick = tl.load(picked + columns, columns < width, -1)
        block = tl.load(candidates + token * blocks + pick // size, (pick >= 0) & (pick // size < blocks), -1)
        entries = block.to(tl.int64) * size + pick % size
        kept = (block >= 0) & (entries < length)
        slots = slots_of_rows(batch, request, entries.to(tl.int32), page_size, kept)
        places, count = compacted(kept, columns, count, width)
        tl.debug_barrier()  # `out` may be `picked`, so only what has been read is written
        tl.store(out + places, slots, kept)
        tl.store(positions + places, entries.to(tl.int32), kept & (want_positions != 0))
    for first in dynamic_range(count, width, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        tl.store(out + columns, -1, columns < width)
        tl.store(positions + columns, -1, (columns < width) & (want_positions != 0))


@triton.jit
def rank_keys(
    scores: tl.tensor,
    stride: tl.tensor,
    length: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    storage: Visibility,
    out: tl.tensor,
    SM: tl.constexpr,
) -> None:
    await_inputs(SM)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.load(rows + token * width + columns, columns < width, -1)
    picked = (row >= 0) & (row < length)
    score = ordered(tl.load(scores + token * stride + row, picked, 0.0)).to(tl.int64)
    position = row // storage.span * storage.period + row % storage.span + storage.start + storage.lag
    keys = (score << 32) + (POSITION_MASK - position)
    tl.store(out + token * width + columns, tl.where(picked, keys, NO_KEY), columns < width)


@triton.jit
def keep_best(
    keys: tl.tensor,
    ranks: tl.tensor,
    rank: tl.tensor,
    width: tl.tensor,
    out: tl.tensor,
    RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Holds a token's keys in registers, and bisects. No two are equal, so some bound has exactly `width` above it."""
    await_inputs(SM)
    token, tokens = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    columns, cells = tl.arange(0, WIDTH), tl.arange(0, RANKS * WIDTH)
    owner, column = cells // WIDTH, cells % WIDTH
    every = tl.load(keys + (owner * tokens + token) * width + column, (owner < ranks) & (column < width), NO_KEY)
    high = tl.max(every)
    low = tl.min(tl.where(every == NO_KEY, high, every))
    count = tl.sum((every != NO_KEY).to(tl.int32))  # from `low` up
    while (count > width) & (low < high):
        middle = (low | high) - ((low ^ high) >> 1)  # rounded up, with no overflow
        above = tl.sum((every >= middle).to(tl.int32))
        low, high = tl.where(above >= width, middle, low), tl.where(above >= width, high, middle - 1)
        count = tl.where(above >= width, above, count)
    own = tl.load(keys + (rank * tokens + token) * width + columns, columns < width, NO_KEY)
    kept = (own >= low) & (own != NO_KEY)
    places, _ = compacted(kept, columns, 0, width)
    positions = tl.where(kept, POSITION_MASK - (own & POSITION_MASK).to(tl.int32), -1)
    tl.store(out + token * width + places, positions, columns < width)


CANDIDATE_SLOTS = program(
    candidate_slots,
    """picked:*i32 width:i32 candidates:*i32 blocks:i32 size:i32 batch:batch visibility:visibility page_size:i32
    out:*i32 positions:*i32 want_positions:i32""",
)
RANK_KEYS = program(rank_keys, "scores:*fp32 stride:i64 length:i32 rows:*i32 width:i32 storage:visibility out:*i64")


def block_maxima_program(size: int) -> Program:
    signature = "scores:*fp32 stride:i64 width:i32 batch:batch visibility:visibility out:*fp32"
    return program(block_maxima, signature, warps=8, SIZE=size, LANES=triton.next_power_of_2(size))


def keep_best_program(ranks: int, width: int) -> Program:
    ranks, width = triton.next_power_of_2(ranks), triton.next_power_of_2(width)
    warps = min(max(ranks * width // 512, 4), 32)
    return program(keep_best, "keys:*i64 ranks:i32 rank:i32 width:i32 out:*i32", warps=warps, RANKS=ranks, WIDTH=width)
