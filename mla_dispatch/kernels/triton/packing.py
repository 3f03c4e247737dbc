"""One kernel before a vendor's attention and one after it. backends/packing.py says what they do."""

import triton
import triton.language as tl

from mla_dispatch.kernels.triton.common import await_inputs, await_inputs_only, compacted, dynamic_range
from mla_dispatch.kernels.triton.launch import program
from mla_dispatch.kernels.triton.numerics import INFINITY, load_bf16, to_bf16
from mla_dispatch.kernels.variant import Variant
from mla_dispatch.probing.environment import Gpu

SLOTS = tl.constexpr(2048)
HEADS = tl.constexpr(8)  # in a block
WIDEST_TILE = tl.constexpr(64)
VALUES = tl.constexpr(512)
ROPE = tl.constexpr(64)
LIST = (
    "*i32,i32,i32,*i32,i32,i32"  # the given slots, their width, the pool's slots; where they go, its stride and width
)


@triton.jit
def _pack_list(slots: tl.tuple, token: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Gives the packed row, and how many slots it has."""
    given, given_width, capacity, out, stride, width = slots
    row, count = out + token * stride, 0
    for first in dynamic_range(0, width, SLOTS):
        columns = first + tl.arange(0, SLOTS)
        slot = tl.load(given + token * given_width + columns, columns < given_width, -1)
        valid = (slot >= 0) & (slot < capacity)
        places, count = compacted(valid, columns, count, width)
        tl.store(row + places, tl.where(valid, slot, -1), columns < width)
    return row, count


@triton.jit
def pack(
    far: tl.tuple,
    near: tl.tuple,
    tallies: tl.tuple,
    rest: tl.tensor,
    tile: tl.tensor,
    never_empty: tl.tensor,
    joined: tl.tensor,
    q: tl.tuple,
    q_rope: tl.tuple,
    widths: tl.tuple,
    heads: tl.tuple,
    q_out: tl.tensor,
    sink: tl.tensor,
    sink_out: tl.tensor,
    pads_sink: tl.tensor,
    SM: tl.constexpr,
) -> None:
    """Along y, the first block takes a token's lists, and each of the others some heads of its query."""
    await_inputs_only(SM)
    token, given_heads, padded_heads = tl.program_id(0).to(tl.int64), heads[0], heads[1]
    if tl.program_id(1) == 0:
        counts, lengths, near_lengths = tallies
        near_row, near_length = _pack_list(near, token)
        row, length = _pack_list(far, token)
        tl.store(counts + token, length + near_length)
        tl.debug_barrier()
        if tile > 1:
            lanes, whole = tl.arange(0, WIDEST_TILE), length // tile * tile
            left_over = tl.load(row + whole + lanes, whole + lanes < length, -1)
            tl.debug_barrier()
            tl.store(rest + token * tile + lanes, left_over, lanes < tile)
            tl.store(row + whole + lanes, -1, whole + lanes < length)
            length = whole
        if (never_empty != 0) & (length + near_length == 0):
            if near[5] > 0:
                tl.store(near_row, 0)
                near_length = 1
            else:
                tl.store(row, 0)
                length = 1
        tl.store(lengths + token, length + joined * near[5])
        tl.store(near_lengths + token, near_length)
    else:
        head, latent, width = (tl.program_id(1) - 1) * HEADS + tl.arange(0, HEADS)[:, None], widths[0], widths[1]
        out, columns = q_out + (token * padded_heads + head) * width, tl.arange(0, VALUES)[None, :]
        values = tl.load(q[0] + token * q[1] + head * q[2] + columns, (head < given_heads) & (columns < latent), 0.0)
        tl.store(out + columns, values, (head < padded_heads) & (columns < latent))
        rotated = latent + tl.arange(0, ROPE)[None, :]
        source = q_rope[0] + token * q_rope[1] + head * q_rope[2] + q_rope[3] + (rotated - latent)
        values_of_rope = tl.load(source, (head < given_heads) & (rotated < width), 0.0)
        tl.store(out + rotated, values_of_rope, (head < padded_heads) & (rotated < width))
        if (pads_sink != 0) & (token == 0):
            tl.store(sink_out + head, tl.load(sink + head, head < given_heads, 0.0), head < padded_heads)


@triton.jit
def finish(
    given: tl.tensor,
    given_lse: tl.tuple,
    counts: tl.tuple,
    sink: tl.tuple,
    heads: tl.tuple,
    rewrites: tl.tensor,
    out: tl.tensor,
    lse: tl.tuple,
    SM: tl.constexpr,
) -> None:
    """Each tuple but `heads` ends in a number that is 0 if there is no such tensor."""
    await_inputs(SM)
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    used, rows, columns = head < heads[0], token * heads[1] + head, tl.arange(0, VALUES)[None, :]
    log, empty = tl.zeros([HEADS], tl.float32), tl.zeros([HEADS], tl.int1)
    if given_lse[1] != 0:
        log = tl.load(given_lse[0] + rows, used, 0.0) * given_lse[1]
        empty = (tl.abs(log) == INFINITY) | (log < -1e29)
    if counts[1]:
        empty |= tl.load(counts[0] + token) == 0
    log, total = tl.where(empty, -INFINITY, log), tl.where(empty, 0.0, 1.0)
    written = used & (empty | (rewrites != 0))
    values = load_bf16(given + rows[:, None] * VALUES + columns, (written & ~empty)[:, None], SM).to(tl.float32)
    whole = total
    if sink[1]:
        whole += tl.exp(tl.load(sink[0] + head, used, 0.0) - log)
    values *= tl.where(total == 0, 0.0, 1 / whole)[:, None]
    tl.store(out + (token * heads[0] + head)[:, None] * VALUES + columns, to_bf16(values, SM), written[:, None])
    if lse[1]:
        tl.store(lse[0] + token * heads[0] + head, log, used)


PACK = program(
    pack,
    f"""far:{LIST} near:{LIST} tallies:*i32,*i32,*i32 rest:*i32 tile:i32 never_empty:i32 joined:i32
    q:*bf16/16,i64/8,i64/8 q_rope:*bf16/16,i64/8,i64/8,i32/64 widths:i32/64,i32/64 heads:i32,i32 q_out:*bf16/16
    sink:*fp32 sink_out:*fp32 pads_sink:i32""",
    warps=8,
)
FINISH = program(
    finish,
    """given:*bf16/16 given_lse:*fp32,fp32 counts:*i32,i32 sink:*fp32,i32 heads:i32,i32 rewrites:i32
    out:*bf16/16 lse:*fp32,i32""",
)


def variants(gpu: Gpu) -> list[Variant]:
    return [Variant(PACK), Variant(FINISH)]
