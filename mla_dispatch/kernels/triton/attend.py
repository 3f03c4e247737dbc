"""Attention over selected rows, read in place from an fp8_ds_mla or bf16 cache.

A block takes one token, BLOCK_HEADS heads and one split of the token's slots; `merge` joins the splits. The latent
is four tiles. Their e4m3 values are exact in bf16, and their scales apply in fp32 outside the products, so neither
an arbitrary scale nor a large query loses anything.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.facts import BF16
from mla_dispatch.formats.fp8_ds_mla import LATENT_TILE, Fp8DsMla
from mla_dispatch.kernels.triton import host
from mla_dispatch.kernels.triton.common import await_inputs, dynamic_range
from mla_dispatch.kernels.triton.host import Tile
from mla_dispatch.kernels.triton.launch import Program, load, program
from mla_dispatch.kernels.triton.numerics import INFINITY, bf16_operand, from_e4m3, load_bf16, to_bf16
from mla_dispatch.kernels.variant import Variant, example
from mla_dispatch.ops.attend import Attend, AttendArgs
from mla_dispatch.ops.binding import Binding
from mla_dispatch.probing.environment import Gpu
from mla_dispatch.problem import CacheTraits, Problem

TILE = tl.constexpr(LATENT_TILE)
LATENT = tl.constexpr(4 * LATENT_TILE)
LN_2 = tl.constexpr(math.log(2))
MOST_SPLITS = 32
MERGE_DIMS = 256

# By (large shared memory, heads in a block).
TILES = {
    (True, 16): Tile(64, 4, 2, 2),
    (True, 32): Tile(64, 8, 2, 1),
    (False, 16): Tile(32, 4, 2, 1),
}

# With one split the results go to `out` and `lse`. With more they go to `parts`, fp32 [tokens x heads x splits, LATENT]
# followed by as many base-2 LSEs.
SIGNATURE = """
    kv:*u8/16 kv_stride:i64/16 kv_slots:i32 q:*bf16/16 slots:*i32 out:*bf16/16 lse:*fp32 want_lse:i32
    parts:*fp32/16 heads:i32 topk:i32 scale_log2:fp32
"""
MERGE_SIGNATURE = "parts:*fp32/16 out:*bf16/16 lse:*fp32 want_lse:i32 splits:i32"


@triton.jit
def _load_rows(rows: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr, SM: tl.constexpr) -> tl.tensor:
    pointers = rows.to(tl.pointer_type(tl.bfloat16))[:, None] + tl.arange(0, WIDTH)[None, :]
    return load_bf16(pointers, valid[:, None], SM)


@triton.jit
def _load_tile(
    rows: tl.tensor, valid: tl.tensor, NUMBER: tl.constexpr, QUANTIZED: tl.constexpr, SM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if QUANTIZED:
        codes = tl.load(rows[:, None] + NUMBER * TILE + tl.arange(0, TILE)[None, :], valid[:, None], 0)
        values = bf16_operand(from_e4m3(codes, SM), SM)
        scales = tl.load((rows + LATENT + 4 * NUMBER).to(tl.pointer_type(tl.float32)), valid, 0.0)[None, :]
    else:
        values = _load_rows(rows + 2 * NUMBER * TILE, valid, TILE, SM)
        scales = 1.0
    return values, scales


@triton.jit
def attend(
    kv: tl.tensor,
    kv_stride: tl.tensor,
    kv_slots: tl.tensor,
    q: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    want_lse: tl.tensor,
    parts: tl.tensor,
    heads: tl.tensor,
    topk: tl.tensor,
    scale_log2: tl.tensor,
    ROPE: tl.constexpr,
    ROPE_OFFSET: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    QUANTIZED: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    await_inputs(SM)
    groups = tl.cdiv(heads, BLOCK_HEADS)
    token = (tl.program_id(0) // groups).to(tl.int64)
    head = tl.program_id(0) % groups * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    split, splits = tl.program_id(1), tl.num_programs(1)
    used, place = head < heads, token * heads + head

    query = q + place * (LATENT + ROPE)
    q0 = _load_rows(query, used, TILE, SM)
    q1 = _load_rows(query + TILE, used, TILE, SM)
    q2 = _load_rows(query + 2 * TILE, used, TILE, SM)
    q3 = _load_rows(query + 3 * TILE, used, TILE, SM)
    if ROPE:
        q_rope = _load_rows(query + LATENT, used, ROPE, SM)

    peak = tl.full([BLOCK_HEADS], -INFINITY, tl.float32)
    total = tl.zeros([BLOCK_HEADS], tl.float32)
    zeros = tl.zeros([BLOCK_HEADS, TILE], tl.float32)
    sum0, sum1, sum2, sum3 = zeros, zeros, zeros, zeros
    for first in dynamic_range(split * KEYS, topk, splits * KEYS, num_stages=STAGES):
        columns = first + tl.arange(0, KEYS)
        slot = tl.load(slots + token * topk + columns, columns < topk, -1)
        valid = (slot >= 0) & (slot < kv_slots)
        slot = slot.to(tl.uint32, bitcast=True)
        rows = kv.to(tl.pointer_type(tl.uint8)) + (slot // PAGE_SIZE).to(tl.int64) * kv_stride
        rows = rows + (slot % PAGE_SIZE).to(tl.int32) * ROW_BYTES
        k0, s0 = _load_tile(rows, valid, 0, QUANTIZED, SM)
        k1, s1 = _load_tile(rows, valid, 1, QUANTIZED, SM)
        k2, s2 = _load_tile(rows, valid, 2, QUANTIZED, SM)
        k3, s3 = _load_tile(rows, valid, 3, QUANTIZED, SM)
        logits = tl.dot(q0, k0.T) * s0 + tl.dot(q1, k1.T) * s1 + tl.dot(q2, k2.T) * s2 + tl.dot(q3, k3.T) * s3
        if ROPE:
            logits += tl.dot(q_rope, _load_rows(rows + ROPE_OFFSET, valid, ROPE, SM).T)
        logits = tl.where(valid[None, :], logits * scale_log2, -INFINITY)

        new_peak = tl.maximum(peak, tl.max(logits, 1))
        base = tl.where(new_peak == -INFINITY, 0.0, new_peak)
        odds, decay = tl.exp2(logits - base[:, None]), tl.exp2(peak - base)
        peak, total = new_peak, total * decay + tl.sum(odds, 1)
        sum0 = tl.dot(bf16_operand(odds * s0, SM), k0, sum0 * decay[:, None])
        sum1 = tl.dot(bf16_operand(odds * s1, SM), k1, sum1 * decay[:, None])
        sum2 = tl.dot(bf16_operand(odds * s2, SM), k2, sum2 * decay[:, None])
        sum3 = tl.dot(bf16_operand(odds * s3, SM), k3, sum3 * decay[:, None])

    sums = (sum0, sum1, sum2, sum3)
    inverse = tl.where(total == 0, 0.0, 1 / total)[:, None]
    lse2 = peak + tl.log2(total)
    dims = tl.arange(0, TILE)[None, :]
    if splits == 1:
        for number in tl.static_range(4):
            result = to_bf16(sums[number] * inverse, SM)
            tl.store(out + place[:, None] * LATENT + number * TILE + dims, result, used[:, None])
        if want_lse:
            tl.store(lse + place, lse2 * LN_2, used)
    else:
        part = place * splits + split
        for number in tl.static_range(4):
            tl.store(parts + part[:, None] * LATENT + number * TILE + dims, sums[number] * inverse, used[:, None])
        count = (tl.num_programs(0) // groups).to(tl.int64) * heads * splits
        tl.store(parts + count * LATENT + part, lse2, used)


@triton.jit
def merge(
    parts: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    want_lse: tl.tensor,
    splits: tl.tensor,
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
    lse2 = tl.load(parts + tl.num_programs(0).to(tl.int64) * splits * LATENT + part, used, -INFINITY)
    values = tl.load(parts + part[:, None] * LATENT + dims[None, :], used[:, None], 0.0)
    peak = tl.max(lse2)
    shares = tl.exp2(lse2 - tl.where(peak == -INFINITY, 0.0, peak))
    total = tl.sum(shares)
    result = tl.sum(values * shares[:, None], 0) * tl.where(total == 0, 0.0, 1 / total)
    tl.store(out + place * LATENT + dims, to_bf16(result, SM))
    if (want_lse != 0) & (tl.program_id(1) == 0):
        tl.store(lse + place, (peak + tl.log2(total)) * LN_2)


MERGE = program(merge, MERGE_SIGNATURE, MAX_SPLITS=MOST_SPLITS, DIMS=MERGE_DIMS)


def attend_program(problem: Problem, gpu: Gpu | None) -> tuple[Program, Tile, int]:
    """Also gives the heads in a block."""
    large, layout = gpu is not None and gpu.shared_memory >= host.LARGE_SHARED_MEMORY, problem.kv_layout
    most_heads = max(heads for size, heads in TILES if size == large)
    block_heads = min(max(triton.next_power_of_2(problem.spec.num_heads), host.LEAST_DOT_SIZE), most_heads)
    tile = host.INTERPRETER_TILE if gpu is None else TILES[large, block_heads]
    chosen = program(
        attend,
        SIGNATURE,
        warps=tile.warps,
        ROPE=layout.rope_dim,
        ROPE_OFFSET=layout.rope_offset,
        ROW_BYTES=problem.row_bytes,
        QUANTIZED=isinstance(layout, Fp8DsMla),
        PAGE_SIZE=problem.page_size,
        BLOCK_HEADS=block_heads,
        KEYS=tile.keys,
        STAGES=tile.stages,
    )
    return chosen, tile, block_heads


def variants(gpu: Gpu) -> list[Variant]:
    no_rope = example(rope_dim=0, traits=CacheTraits(padded_rows=True))
    problems = example(), no_rope, example(BF16), example(heads=128), example(BF16, heads=128)
    return [Variant(MERGE, example()), *(Variant(attend_program(problem, gpu)[0], problem) for problem in problems)]


def bind(binding: Binding) -> Attend:
    device, spec = binding.device, binding.problem.spec
    heads, latent, scale_log2 = spec.num_heads, spec.kv_lora_rank, spec.softmax_scale / math.log(2)
    chosen, tile, block_heads = attend_program(binding.problem, binding.gpu)
    launch, merge_parts, groups = load(chosen, device), load(MERGE, device), ceil_div(heads, block_heads)
    resident = tile.blocks_per_sm * host.sm_count(binding.gpu)

    def run(args: AttendArgs) -> tuple[Tensor, Tensor | None]:
        kv, out, tokens, want_lse = args.kv, args.out, args.q.shape[0], int(args.want_lse)
        if out is None:
            out = torch.empty(tokens, heads, latent, dtype=torch.bfloat16, device=device)
        lse = torch.empty(tokens, heads, dtype=torch.float32, device=device) if want_lse else None
        splits = max(1, min(resident // (tokens * groups), ceil_div(spec.topk, tile.keys), MOST_SPLITS))
        parts = None
        if splits > 1:
            parts = torch.empty(tokens * heads * splits * (latent + 1), dtype=torch.float32, device=device)
        results = {"out": out, "lse": lse, "want_lse": want_lse, "parts": parts}
        launch(
            tokens * groups,
            splits,
            kv=kv,
            kv_stride=host.page_bytes(kv),
            kv_slots=host.slot_count(kv),
            q=args.q,
            slots=args.slots,
            heads=heads,
            topk=spec.topk,
            scale_log2=scale_log2,
            **results,
        )
        if splits > 1:
            merge_parts(tokens * heads, latent // MERGE_DIMS, splits=splits, **results)
        return out, lse

    return run
