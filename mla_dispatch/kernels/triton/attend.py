"""Attention over selected rows, read in place from one pool or two, in any cache format.

A block takes one token, BLOCK_HEADS heads and one split of the token's slots; `merge` joins the splits. V is four
tiles. Their e4m3 values are exact in bf16. fp8_ds_mla's scales apply in fp32 outside the products, so neither an
arbitrary scale nor a large query loses anything. fp8_v4's are powers of two, and go into the values.
"""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.facts import BF16, FP8_V4
from mla_dispatch.formats import fp8_v4
from mla_dispatch.formats.fp8_ds_mla import LATENT_TILE
from mla_dispatch.kernels.triton import host
from mla_dispatch.kernels.triton.common import await_inputs, dynamic_range, either_pool, split_slot
from mla_dispatch.kernels.triton.host import Pool, Tile
from mla_dispatch.kernels.triton.launch import Program, load, program
from mla_dispatch.kernels.triton.numerics import INFINITY, bf16_operand, from_e4m3, load_bf16, power_of_two, to_bf16
from mla_dispatch.kernels.variant import Variant, example
from mla_dispatch.ops.attend import WIDEST_FULL_LIST, AttendArgs
from mla_dispatch.ops.binding import Binding
from mla_dispatch.picking import EVERY_TOKEN
from mla_dispatch.probing.environment import Gpu
from mla_dispatch.problem import CacheTraits, Problem

TILE = tl.constexpr(LATENT_TILE)
VALUES = tl.constexpr(4 * LATENT_TILE)
V4_TILE = tl.constexpr(fp8_v4.TILE)
V4_SCALES = tl.constexpr(fp8_v4.SCALE_BYTES)
SCAN = tl.constexpr(1024)
LN_2 = tl.constexpr(math.log(2))
MOST_SPLITS = 32
MERGE_DIMS = 256

# By (large shared memory, heads in a block).
TILES = {
    (True, 16): Tile(64, 4, 2, 2),
    (True, 32): Tile(64, 8, 2, 1),
    (False, 16): Tile(32, 4, 2, 1),
}

# With one split the results go to `out` and `lse`. With more they go to `parts`, fp32 [tokens x heads x splits, VALUES]
# followed by as many base-2 LSEs.
RESULTS = "parts:*fp32/16 out:*bf16/16 lse:*fp32 want_lse:i32 sink:*fp32 has_sink:i32 heads:i32"
SIGNATURE = f"""
    kv:pool slots:*i32 width:i32 near:pool near_slots:*i32 near_width:i32 trim:i32
    q:*bf16/16 q_strides:i64/8,i64/8 q_rope:*bf16/16 rope_strides:i64/8,i64/8 rope_start:i32/64 scale_log2:fp32
    begun:*bf16/16,*fp32,i32 {RESULTS}
"""


@triton.jit
def _load_rows(rows: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr, SM: tl.constexpr) -> tl.tensor:
    pointers = rows.to(tl.pointer_type(tl.bfloat16))[:, None] + tl.arange(0, WIDTH)[None, :]
    return load_bf16(pointers, valid[:, None], SM)


@triton.jit
def _load_tile(
    rows: tl.tensor,
    footers: tl.tensor,
    valid: tl.tensor,
    NUMBER: tl.constexpr,
    FP8: tl.constexpr,
    FOOTER: tl.constexpr,
    SM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The values, and what is left to scale them by."""
    columns, scales = tl.arange(0, TILE)[None, :], 1.0
    if FOOTER:
        left = columns < V4_TILE
        codes = tl.load(rows[:, None] + NUMBER * TILE + columns, valid[:, None] & (left | (NUMBER < 3)), 0)
        exponents = tl.load(footers.to(tl.pointer_type(tl.int32)) + NUMBER // 2, valid, 0) >> (NUMBER % 2 * 16)
        first, second = power_of_two(exponents & 255), power_of_two((exponents >> 8) & 255)
        values = bf16_operand(from_e4m3(codes, SM), SM)
        if NUMBER < 3:
            values *= tl.where(left, bf16_operand(first, SM)[:, None], bf16_operand(second, SM)[:, None])
        else:  # its right half is the RoPE part
            rope = (rows + 3 * TILE - V4_TILE).to(tl.pointer_type(tl.bfloat16))[:, None] + columns
            values = tl.where(
                left, values * bf16_operand(first, SM)[:, None], load_bf16(rope, valid[:, None] & ~left, SM)
            )
    elif FP8:
        codes = tl.load(rows[:, None] + NUMBER * TILE + columns, valid[:, None], 0)
        values = bf16_operand(from_e4m3(codes, SM), SM)
        scales = tl.load((rows + VALUES + 4 * NUMBER).to(tl.pointer_type(tl.float32)), valid, 0.0)[None, :]
    else:
        values = _load_rows(rows + 2 * NUMBER * TILE, valid, TILE, SM)
    return values, scales


@triton.jit
def _used_width(slots: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Up to the last slot that is not negative."""
    ends = tl.zeros([SCAN], tl.int32)
    for first in dynamic_range(0, width, SCAN):
        columns = first + tl.arange(0, SCAN)
        ends = tl.where(tl.load(slots + columns, columns < width, -1) >= 0, columns + 1, ends)
    return tl.max(ends)


@triton.jit
def _inverse(peak: tl.tensor, total: tl.tensor, sink: tl.tensor) -> tl.tensor:
    """Of the softmax's denominator, which is `total` at a base-2 logit of `peak`, and the sink's share."""
    return tl.where(total == 0, 0.0, 1 / (total + tl.exp2(sink / LN_2 - peak)))


@triton.jit
def attend(
    kv: Pool,
    slots: tl.tensor,
    width: tl.tensor,
    near: Pool,
    near_slots: tl.tensor,
    near_width: tl.tensor,
    trim: tl.tensor,
    q: tl.tensor,
    q_strides: tl.tuple,
    q_rope: tl.tensor,
    rope_strides: tl.tuple,
    rope_start: tl.tensor,
    scale_log2: tl.tensor,
    begun: tl.tuple,
    parts: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    want_lse: tl.tensor,
    sink: tl.tensor,
    has_sink: tl.tensor,
    heads: tl.tensor,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    ROPE_OFFSET: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    FP8: tl.constexpr,
    FOOTER: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
    CONTINUES: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """With CONTINUES, `begun` is attention over other keys, its base-2 LSE, and the heads that those two have."""
    await_inputs(SM)
    groups = tl.cdiv(heads, BLOCK_HEADS)
    token = (tl.program_id(0) // groups).to(tl.int64)
    head = tl.program_id(0) % groups * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    split, splits = tl.program_id(1), tl.num_programs(1)
    used, place, dims = head < heads, token * heads + head, tl.arange(0, TILE)[None, :]
    slots, near_slots = slots + token * width, near_slots + token * near_width
    if trim:
        width = _used_width(slots, width)

    query = q + token * q_strides[0] + head.to(tl.int64) * q_strides[1]
    rotated = q_rope + token * rope_strides[0] + head.to(tl.int64) * rope_strides[1] + rope_start
    q0 = _load_rows(query, used, TILE, SM)
    q1 = _load_rows(query + TILE, used, TILE, SM)
    q2 = _load_rows(query + 2 * TILE, used, TILE, SM)
    left = 3 * TILE + dims < LATENT
    q3 = load_bf16(query[:, None] + 3 * TILE + dims, used[:, None] & left, SM)
    if LATENT < VALUES:  # the RoPE part fills the last tile
        q3 = tl.where(left, q3, load_bf16(rotated[:, None] + 3 * TILE - LATENT + dims, used[:, None] & ~left, SM))
    elif ROPE:
        q4 = _load_rows(rotated, used, ROPE, SM)

    peak = tl.full([BLOCK_HEADS], -INFINITY, tl.float32)
    total = tl.zeros([BLOCK_HEADS], tl.float32)
    zeros = tl.zeros([BLOCK_HEADS, TILE], tl.float32)
    sum0, sum1, sum2, sum3 = zeros, zeros, zeros, zeros
    if CONTINUES:
        peak = tl.load(begun[1] + token * begun[2] + head, used, -INFINITY)
        has_keys = ~((tl.abs(peak) == INFINITY) | (peak < -1e29))
        peak, total = tl.where(has_keys, peak, -INFINITY), tl.where(has_keys, 1.0, 0.0)
        so_far = begun[0] + (token * begun[2] + head) * VALUES
        sum0 = _load_rows(so_far, has_keys, TILE, SM).to(tl.float32)
        sum1 = _load_rows(so_far + TILE, has_keys, TILE, SM).to(tl.float32)
        sum2 = _load_rows(so_far + 2 * TILE, has_keys, TILE, SM).to(tl.float32)
        sum3 = _load_rows(so_far + 3 * TILE, has_keys, TILE, SM).to(tl.float32)
        tl.debug_barrier()  # it may lie in `out`
    near_end = tl.cdiv(near_width, KEYS) * KEYS
    for first in dynamic_range(split * KEYS, near_end + width, splits * KEYS, num_stages=STAGES):
        is_near = first < near_end
        pool, columns = either_pool(is_near, near, kv), tl.where(is_near, first, first - near_end) + tl.arange(0, KEYS)
        slot = tl.load(
            tl.where(is_near, near_slots, slots) + columns, columns < tl.where(is_near, near_width, width), -1
        )
        valid = (slot >= 0) & (slot < pool.slots)
        page, offset = split_slot(pool, slot)
        rows, footers = page + offset * ROW_BYTES, page + pool.page_size * ROW_BYTES + offset * V4_SCALES
        k0, s0 = _load_tile(rows, footers, valid, 0, FP8, FOOTER, SM)
        k1, s1 = _load_tile(rows, footers, valid, 1, FP8, FOOTER, SM)
        k2, s2 = _load_tile(rows, footers, valid, 2, FP8, FOOTER, SM)
        k3, s3 = _load_tile(rows, footers, valid, 3, FP8, FOOTER, SM)
        logits = tl.dot(q0, k0.T) * s0 + tl.dot(q1, k1.T) * s1 + tl.dot(q2, k2.T) * s2 + tl.dot(q3, k3.T) * s3
        if LATENT + ROPE > VALUES:
            logits += tl.dot(q4, _load_rows(rows + ROPE_OFFSET, valid, ROPE, SM).T)
        logits = tl.where(valid[None, :], logits * scale_log2, -INFINITY)

        new_peak = tl.maximum(peak, tl.max(logits, 1))
        base = tl.where(new_peak == -INFINITY, 0.0, new_peak)
        odds, decay = tl.exp2(logits - base[:, None]), tl.exp2(peak - base)
        peak, total = new_peak, total * decay + tl.sum(odds, 1)
        sum0 = tl.dot(bf16_operand(odds * s0, SM), k0, sum0 * decay[:, None])
        sum1 = tl.dot(bf16_operand(odds * s1, SM), k1, sum1 * decay[:, None])
        sum2 = tl.dot(bf16_operand(odds * s2, SM), k2, sum2 * decay[:, None])
        sum3 = tl.dot(bf16_operand(odds * s3, SM), k3, sum3 * decay[:, None])

    sums, lse2 = (sum0, sum1, sum2, sum3), peak + tl.log2(total)
    sinks = tl.full([BLOCK_HEADS], -INFINITY, tl.float32)
    if (has_sink != 0) & (splits == 1):
        sinks = tl.load(sink + head, used, -INFINITY)
    inverse = _inverse(peak, total, sinks)[:, None]
    if splits == 1:
        for number in tl.static_range(4):
            result = to_bf16(sums[number] * inverse, SM)
            tl.store(out + place[:, None] * VALUES + number * TILE + dims, result, used[:, None])
        if want_lse:
            tl.store(lse + place, lse2 * LN_2, used)
    else:
        part = place * splits + split
        for number in tl.static_range(4):
            tl.store(parts + part[:, None] * VALUES + number * TILE + dims, sums[number] * inverse, used[:, None])
        count = (tl.num_programs(0) // groups).to(tl.int64) * heads * splits
        tl.store(parts + count * VALUES + part, lse2, used)


@triton.jit
def merge(
    splits: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    want_lse: tl.tensor,
    sink: tl.tensor,
    has_sink: tl.tensor,
    heads: tl.tensor,
    MAX_SPLITS: tl.constexpr,
    DIMS: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One block for each token and head along x, and each DIMS values along y."""
    await_inputs(SM)
    place = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * DIMS + tl.arange(0, DIMS)
    used = tl.arange(0, MAX_SPLITS) < splits
    part = place * splits + tl.arange(0, MAX_SPLITS)
    lse2 = tl.load(parts + tl.num_programs(0).to(tl.int64) * splits * VALUES + part, used, -INFINITY)
    values = tl.load(parts + part[:, None] * VALUES + dims[None, :], used[:, None], 0.0)
    own_sink = tl.full([], -INFINITY, tl.float32)
    if has_sink:
        own_sink = tl.load(sink + tl.program_id(0) % heads)
    peak = tl.max(lse2)
    shares = tl.exp2(lse2 - tl.where(peak == -INFINITY, 0.0, peak))
    total = tl.sum(shares)
    result = tl.sum(values * shares[:, None], 0) * _inverse(peak, total, own_sink)
    tl.store(out + place * VALUES + dims, to_bf16(result, SM))
    if (want_lse != 0) & (tl.program_id(1) == 0):
        tl.store(lse + place, (peak + tl.log2(total)) * LN_2)


MERGE = program(merge, f"splits:i32 {RESULTS}", MAX_SPLITS=MOST_SPLITS, DIMS=MERGE_DIMS)


def attend_program(problem: Problem, gpu: Gpu | None, continues: bool = False) -> tuple[Program, Tile, int]:
    """Also gives the heads in a block."""
    large, layout = gpu is not None and gpu.shared_memory >= host.LARGE_SHARED_MEMORY, problem.kv_layout
    most_heads = max(heads for size, heads in TILES if size == large)
    block_heads = min(max(triton.next_power_of_2(problem.spec.num_heads), host.LEAST_DOT_SIZE), most_heads)
    tile = host.INTERPRETER_TILE if gpu is None else TILES[large, block_heads]
    if problem.cache_format == FP8_V4 and gpu is not None:  # its scaled values pass through shared memory
        tile = tile._replace(keys=tile.keys // 2)
    chosen = program(
        attend,
        SIGNATURE,
        warps=tile.warps,
        LATENT=layout.latent_dim,
        ROPE=layout.rope_dim,
        ROPE_OFFSET=layout.rope_offset,
        **host.row_constants(problem),
        BLOCK_HEADS=block_heads,
        KEYS=tile.keys,
        STAGES=tile.stages,
        CONTINUES=continues,
    )
    return chosen, tile, block_heads


def variants(gpu: Gpu) -> list[Variant]:
    no_rope = example(rope_dim=0, traits=CacheTraits(padded_rows=True))
    v4 = [
        example(name, heads, kv_lora_rank=448, value_dim=512)
        for name, heads in ((FP8_V4, 16), (FP8_V4, 128), (BF16, 16))
    ]
    problems = example(), no_rope, example(BF16), example(heads=128), example(BF16, heads=128), *v4
    found = [Variant(MERGE, example()), *(Variant(attend_program(problem, gpu)[0], problem) for problem in problems)]
    return found + [Variant(attend_program(example(), gpu, continues=True)[0])] * (gpu.sm // 10 == 12)


def bind(binding: Binding, continues: bool = False) -> Callable[..., tuple[Tensor, Tensor | None]]:
    """One that `continues` also takes a dense result and its base-2 LSE, and adds its slots to that attention."""
    device, problem, spec = binding.device, binding.problem, binding.problem.spec
    heads, values, scale_log2 = spec.num_heads, VALUES.value, spec.softmax_scale / math.log(2)
    chosen, tile, block_heads = attend_program(problem, binding.gpu, continues)
    launch, merge_parts = load(chosen, device, binding.gpu), load(MERGE, device, binding.gpu)
    groups, resident = ceil_div(heads, block_heads), tile.blocks_per_sm * host.sm_count(binding.gpu)
    most_splits = 1 if problem.batch_invariant or continues else MOST_SPLITS
    shares_context = problem.share != EVERY_TOKEN

    def run(args: AttendArgs, *begun: Tensor) -> tuple[Tensor, Tensor | None]:
        q, out, tokens, width = args.q, args.out, *args.slots.shape
        if out is None:
            out = torch.empty(tokens, heads, values, dtype=torch.bfloat16, device=device)
        lse = torch.empty(tokens, heads, dtype=torch.float32, device=device) if args.want_lse else None
        kv, q_rope = host.pool(args.kv), q if args.q_rope is None else args.q_rope
        near, near_slots, near_width = kv, args.slots, 0
        if args.window_slots is not None:
            near, near_slots, near_width = host.pool(args.window_kv), args.window_slots, args.window_slots.shape[1]
        tiles = ceil_div(width, tile.keys) + ceil_div(near_width, tile.keys)
        splits, parts = max(1, min(resident // (tokens * groups), tiles, most_splits)), None
        if splits > 1:
            parts = torch.empty(tokens * heads * splits * (values + 1), dtype=torch.float32, device=device)
        results = {"parts": parts, "out": out, "lse": lse, "want_lse": int(args.want_lse), "heads": heads}
        results |= {"sink": args.sink, "has_sink": int(args.sink is not None)}
        launch(
            tokens * groups,
            splits,
            kv=kv,
            slots=args.slots,
            width=width,
            near=near,
            near_slots=near_slots,
            near_width=near_width,
            trim=int(shares_context or width > WIDEST_FULL_LIST),
            q=q,
            q_strides=q.stride()[:2],
            q_rope=q_rope,
            rope_strides=q_rope.stride()[:2],
            rope_start=spec.kv_lora_rank if args.q_rope is None else 0,
            scale_log2=scale_log2,
            begun=(*begun, begun[0].shape[1]) if continues else (None, None, 0),
            **results,
        )
        if splits > 1:
            merge_parts(tokens * heads, values // MERGE_DIMS, splits=splits, **results)
        return out, lse

    return run
