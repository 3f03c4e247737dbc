"""The kernels of `TritonGlue` that find slots or move rows. Its methods of the same names say what they do."""

import triton
import triton.language as tl

from mla_dispatch.inputs import token_map as maps
from mla_dispatch.kernels.triton.common import (
    MOST_TOKENS,
    await_inputs,
    capped,
    count_rows,
    dynamic_range,
    either_pool,
    load_integers,
    locate,
    slots_of_rows,
    split_slot,
    tokens_seen,
    visible_rows,
)
from mla_dispatch.kernels.triton.host import BatchView, Integers
from mla_dispatch.kernels.triton.launch import program
from mla_dispatch.picking import Visibility

NOT_A_TOKEN = tl.constexpr(maps.NOT_A_TOKEN)
TOKENS = tl.constexpr(128)  # in a block that gives a value for each
COLUMNS = tl.constexpr(512)  # in a block that gives part of a token's row
REQUESTS = tl.constexpr(32)  # in a step
REGIONS = tl.constexpr(4)
STRIP_BYTES = tl.constexpr(32)


@triton.jit
def token_map(
    lengths: Integers, step: tl.tensor, requests: tl.tensor, tokens: tl.tensor, out: tl.tensor, SM: tl.constexpr
) -> None:
    await_inputs(SM)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    request, end, before = tl.zeros([TOKENS], tl.int32), tl.full([TOKENS], NOT_A_TOKEN, tl.int32), 0
    for first in dynamic_range(0, requests, REQUESTS):
        numbers = first + tl.arange(0, REQUESTS)
        counts = load_integers(lengths, numbers.to(tl.int64) * step, numbers < requests)
        ends = before + tl.cumsum(tl.minimum(tl.maximum(counts, 0), tokens), 0)
        passed = ends[None, :] <= token[:, None]
        request += tl.sum(passed.to(tl.int32), 1)
        end = tl.minimum(end, tl.min(tl.where(passed, NOT_A_TOKEN, ends[None, :]), 1))
        before = tl.minimum(tl.max(ends), 2 * tokens)  # past the end of any request that has a token
    tl.store(out + token, tl.minimum(request, requests - 1), token < tokens)
    tl.store(out + tokens + token, tl.where(end == NOT_A_TOKEN, NOT_A_TOKEN, end - 1 - token), token < tokens)


@triton.jit
def new_slots(
    batch: BatchView, storage: Visibility, page_size: tl.tensor, out: tl.tensor, tokens: tl.tensor, SM: tl.constexpr
) -> None:
    await_inputs(SM)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    request, later = locate(batch, tl.minimum(token, tokens - 1))
    seen = tokens_seen(batch, request, later)
    row = count_rows(storage, seen - 1)
    adds = count_rows(storage, capped(batch, seen)) > row
    tl.store(out + token, slots_of_rows(batch, request, row, page_size, adds), token < tokens)


@triton.jit
def slots_at(
    batch: BatchView,
    storage: Visibility,
    page_size: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    positions: Integers,
    ratio: tl.tensor,
    SM: tl.constexpr,
) -> None:
    await_inputs(SM)
    request, _ = locate(batch, tl.program_id(0))
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    cells = tl.program_id(0).to(tl.int64) * width + columns
    position = tl.minimum(load_integers(positions, cells, columns < width), MOST_TOKENS)
    exists = (position >= 0) & (position < capped(batch, tokens_seen(batch, request, 0)) // ratio)
    rows = count_rows(storage, position)
    slots = slots_of_rows(batch, request, rows, page_size, exists & (count_rows(storage, position + 1) > rows))
    tl.debug_barrier()  # `out` may be `positions`
    tl.store(out + cells, slots, columns < width)


@triton.jit
def recent(
    batch: BatchView, storage: Visibility, page_size: tl.tensor, out: tl.tensor, width: tl.tensor, SM: tl.constexpr
) -> None:
    await_inputs(SM)
    request, later = locate(batch, tl.program_id(0))
    visible = visible_rows(batch, storage, request, later, batch.pages.to(tl.int64) * page_size).to(tl.int32)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    rows = tl.maximum(visible - width, 0) + columns
    slots = slots_of_rows(batch, request, rows, page_size, rows < visible)
    tl.store(out + tl.program_id(0).to(tl.int64) * width + columns, slots, columns < width)


@triton.jit
def copy_slots(
    pools: tl.tuple,
    sizes: tl.tuple,
    shares: tl.tuple,
    source: Integers,
    target: Integers,
    pairs: tl.tensor,
    held: tl.tensor,
    SM: tl.constexpr,
) -> None:
    """A block takes one strip of one region's rows for all pairs, so that it alone orders their reads and writes."""
    await_inputs(SM)
    pool, size, share, before = pools[0], sizes[0], shares[0], 0
    for number in tl.static_range(1, REGIONS):
        reached = tl.program_id(1) >= number
        pool, before = either_pool(reached, pools[number], pool), before + tl.where(reached, size, 0)
        size, share = tl.where(reached, sizes[number], size), tl.where(reached, shares[number], share)
    columns = tl.program_id(0) * STRIP_BYTES + tl.arange(0, STRIP_BYTES)[None, :]
    for storing in tl.static_range(2):
        for first in dynamic_range(0, tl.where(tl.program_id(0) * STRIP_BYTES < size, pairs, 0), TOKENS):
            pair = first + tl.arange(0, TOKENS)
            old, new = load_integers(source, pair, pair < pairs), load_integers(target, pair, pair < pairs)
            moved = (tl.minimum(old, new) >= 0) & (tl.maximum(old, new) // share < pool.slots)
            moved &= (old % share == share - 1) & (new % share == share - 1)
            page, offset = split_slot(pool, (new if storing else old) // share)
            cached = (page + offset.to(tl.int64) * size)[:, None] + columns
            staged = held + pairs.to(tl.int64) * before + pair[:, None].to(tl.int64) * size + columns
            mask = moved[:, None] & (columns < size)
            tl.store(cached if storing else staged, tl.load(staged if storing else cached, mask), mask)
        tl.debug_barrier()


_ROWS = "batch:batch storage:visibility page_size:i32 out:*i32"
_POOLS, _NUMBERS = (",".join([name] * REGIONS.value) for name in ("loose_pool", "i32"))

TOKEN_MAP = program(token_map, "lengths:integers step:i64 requests:i32 tokens:i32 out:*i32")
NEW_SLOTS = program(new_slots, f"{_ROWS} tokens:i32")
SLOTS_AT = program(slots_at, f"{_ROWS} width:i32 positions:integers ratio:i32")
RECENT = program(recent, f"{_ROWS} width:i32")
COPY_SLOTS = program(
    copy_slots,
    f"pools:{_POOLS} sizes:{_NUMBERS} shares:{_NUMBERS} source:integers target:integers pairs:i32 held:*u8",
    warps=32,
)
