"""Quantizes new tokens into both caches. One block for each token."""

import math

import triton
import triton.language as tl

from mla_dispatch.facts import BF16, FP8_V4, INDEX_FP4
from mla_dispatch.formats import fp8_ds_mla, fp8_v4
from mla_dispatch.kernels.triton import host
from mla_dispatch.kernels.triton.common import await_inputs, load_integers, split_slot
from mla_dispatch.kernels.triton.host import Integers, Pool
from mla_dispatch.kernels.triton.launch import Program, load, program
from mla_dispatch.kernels.triton.numerics import (
    E4M3_MAX,
    FP4_GROUP,
    power_of_two,
    quantize_fp4,
    quantize_index,
    scale_exponent,
    to_e4m3,
)
from mla_dispatch.kernels.variant import Variant, example
from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.write import Write, WriteArgs
from mla_dispatch.probing.environment import Gpu
from mla_dispatch.problem import CacheTraits, Problem

LATENT_TILE = tl.constexpr(fp8_ds_mla.LATENT_TILE)
LATENT_MIN_EXPONENT = tl.constexpr(127 + math.ceil(math.log2(fp8_ds_mla.LATENT_MIN_SCALE)))
V4_TILE = tl.constexpr(fp8_v4.TILE)
V4_TILES = tl.constexpr(fp8_v4.SCALE_BYTES)  # the last is the RoPE part, whose scale byte is 0
V4_MIN_AMAX = tl.constexpr(fp8_v4.MIN_AMAX)

# A cache that is left alone has 0 slots.
SIGNATURE = """
    kv:pool index:loose_pool latent:*bf16 latent_stride:i64 rope:*bf16 rope_stride:i64 key:*bf16 key_stride:i64
    slots:integers slots_per_key:i32
"""


@triton.jit
def _write_latent(
    row: tl.tensor,
    scales: tl.tensor,
    latent: tl.tensor,
    LATENT: tl.constexpr,
    FP8: tl.constexpr,
    FOOTER: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """`scales` is where they go in a page with a footer."""
    TILE: tl.constexpr = V4_TILE if FOOTER else LATENT_TILE
    tiles = tl.arange(0, V4_TILES if FOOTER else (LATENT + TILE - 1) // TILE)
    columns = tiles[:, None] * TILE + tl.arange(0, TILE)[None, :]
    values = tl.load(latent + columns, columns < LATENT, 0.0)
    if FP8:
        wide = values.to(tl.float32)
        amax = tl.max(tl.abs(wide), 1)
        if FOOTER:
            exponent = scale_exponent(tl.maximum(amax, V4_MIN_AMAX), E4M3_MAX)
            tl.store(scales + tiles, tl.where(tiles < LATENT // TILE, exponent, 0).to(tl.uint8))
        else:
            exponent = tl.maximum(scale_exponent(amax, E4M3_MAX), LATENT_MIN_EXPONENT)
            tl.store((row + LATENT).to(tl.pointer_type(tl.float32)) + tiles, power_of_two(exponent))
        tl.store(row + columns, to_e4m3(wide * power_of_two(254 - exponent)[:, None], SM), columns < LATENT)
    else:
        tl.store(row.to(tl.pointer_type(tl.bfloat16)) + columns, values, columns < LATENT)


@triton.jit
def write(
    kv: Pool,
    index: Pool,
    latent: tl.tensor,
    latent_stride: tl.tensor,
    rope: tl.tensor,
    rope_stride: tl.tensor,
    key: tl.tensor,
    key_stride: tl.tensor,
    slots: Integers,
    slots_per_key: tl.tensor,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    ROPE_OFFSET: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    FP8: tl.constexpr,
    FOOTER: tl.constexpr,
    DIM: tl.constexpr,
    FP4: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    await_inputs(SM)
    token = tl.program_id(0).to(tl.int64)
    slot = load_integers(slots, token, token >= 0)

    if (slot >= 0) & (slot < kv.slots):
        page, offset = split_slot(kv, slot)
        row, scales = page + offset * ROW_BYTES, page + kv.page_size * ROW_BYTES + offset * V4_TILES
        _write_latent(row, scales, latent + token * latent_stride, LATENT, FP8, FOOTER, SM)
        if ROW_BYTES > ROPE_OFFSET:
            columns = tl.arange(0, (ROW_BYTES - ROPE_OFFSET) // 2)
            tail = (row + ROPE_OFFSET).to(tl.pointer_type(tl.uint16)) + columns
            if ROPE:
                tl.store(tail, tl.load(rope + token * rope_stride + columns).to(tl.uint16, bitcast=True))
            else:
                tl.store(tail, 0)

    if (slot >= 0) & (slot % slots_per_key == slots_per_key - 1) & (slot // slots_per_key < index.slots):
        start, place = split_slot(index, slot // slots_per_key)
        values = tl.load(key + token * key_stride + tl.arange(0, DIM)[None, :])
        if FP4:
            pairs, exponents = quantize_fp4(values)
            tl.store(start + place * (DIM // 2) + tl.arange(0, DIM // 2)[None, :], pairs)
            footer = start + index.page_size * (DIM // 2) + place * (DIM // FP4_GROUP)
            tl.store(footer + tl.arange(0, DIM // FP4_GROUP)[None, :], exponents)
        else:
            codes, scale = quantize_index(values, SM)
            tl.store(start + place * DIM + tl.arange(0, DIM)[None, :], codes)
            tl.store((start + index.page_size * DIM).to(tl.pointer_type(tl.float32)) + place + tl.arange(0, 1), scale)


def write_program(problem: Problem) -> Program:
    layout = problem.kv_layout
    return program(
        write,
        SIGNATURE,
        LATENT=layout.latent_dim,
        ROPE=layout.rope_dim,
        ROPE_OFFSET=layout.rope_offset,
        **host.row_constants(problem),
        DIM=problem.spec.index_dim,
        FP4=problem.index_format == INDEX_FP4,
    )


def variants(gpu: Gpu) -> list[Variant]:
    no_rope = example(rope_dim=0, traits=CacheTraits(padded_rows=True), index_format=INDEX_FP4)
    problems = example(), example(BF16, kv_lora_rank=448), example(FP8_V4, kv_lora_rank=448), no_rope
    return [Variant(write_program(problem), problem) for problem in problems]


def bind(binding: Binding) -> Write:
    launch = load(write_program(binding.problem), binding.device, binding.gpu)

    def run(args: WriteArgs) -> None:
        launch(
            args.slots.shape[0],
            1,
            kv=host.pool(args.kv),
            index=host.pool(args.index),
            latent=args.latent,
            latent_stride=host.row_stride(args.latent),
            rope=args.rope,
            rope_stride=host.row_stride(args.rope),
            key=args.index_key,
            key_stride=host.row_stride(args.index_key),
            slots=host.integers(args.slots),
            slots_per_key=args.slots_per_key,
        )

    return run
