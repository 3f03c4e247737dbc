"""Quantizes new tokens into both caches. One block for each token."""

import math

import triton
import triton.language as tl

from mla_dispatch.facts import BF16, INDEX_FP4
from mla_dispatch.formats import Fp8DsMla, fp8_ds_mla
from mla_dispatch.formats import index as index_formats
from mla_dispatch.kernels.triton import host
from mla_dispatch.kernels.triton.common import await_inputs
from mla_dispatch.kernels.triton.launch import Program, load, program
from mla_dispatch.kernels.triton.numerics import (
    E4M3_MAX,
    INDEX_MIN_AMAX,
    power_of_two,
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
FP4_GROUP = tl.constexpr(index_formats.FP4_GROUP)
E2M1_MAX = tl.constexpr(index_formats.E2M1_MAX)

# A cache that is left alone has 0 slots. `slot_words` is 1 for int32 slots and 2 for int64.
SIGNATURE = """
    kv:*u8/16 kv_stride:i64/16 kv_slots:i32 index:*u8/4 index_stride:i64/4 index_slots:i32
    latent:*bf16 latent_stride:i64 rope:*bf16 rope_stride:i64 key:*bf16 key_stride:i64
    slots:*i32 slot_words:i32 page_size:i32
"""


@triton.jit
def _write_latent(
    row: tl.tensor, latent: tl.tensor, LATENT: tl.constexpr, QUANTIZED: tl.constexpr, SM: tl.constexpr
) -> None:
    tiles = tl.arange(0, LATENT // LATENT_TILE)
    columns = tiles[:, None] * LATENT_TILE + tl.arange(0, LATENT_TILE)[None, :]
    values = tl.load(latent + columns)
    if QUANTIZED:
        wide = values.to(tl.float32)
        exponent = tl.maximum(scale_exponent(tl.max(tl.abs(wide), 1), E4M3_MAX), LATENT_MIN_EXPONENT)
        tl.store(row + columns, to_e4m3(wide * power_of_two(254 - exponent)[:, None], SM))
        tl.store((row + LATENT).to(tl.pointer_type(tl.float32)) + tiles, power_of_two(exponent))
    else:
        tl.store(row.to(tl.pointer_type(tl.bfloat16)) + columns, values)


@triton.jit
def _write_fp4_key(values_out: tl.tensor, scales_out: tl.tensor, key: tl.tensor, DIM: tl.constexpr) -> None:
    groups = tl.arange(0, DIM // FP4_GROUP)
    values = tl.load(key + groups[:, None] * FP4_GROUP + tl.arange(0, FP4_GROUP)[None, :]).to(tl.float32)
    exponent = scale_exponent(tl.maximum(tl.max(tl.abs(values), 1), INDEX_MIN_AMAX), E2M1_MAX)
    size = tl.minimum(tl.abs(values) * power_of_two(254 - exponent)[:, None], E2M1_MAX)
    # e2m1 steps by 0.5 up to 2, by 1 up to 4, then by 2. Adding 2^23 rounds to an even integer.
    steps = tl.where(size < 2, 2 * size, tl.where(size < 4, size + 2, size * 0.5 + 4))
    codes = (steps + 8388608.0).to(tl.int32, bitcast=True) & 7
    codes = tl.where((values < 0) & (codes > 0), codes + 8, codes)
    low, high = tl.split(tl.reshape(codes, [DIM // 2, 2]))
    tl.store(values_out + tl.arange(0, DIM // 2), (low | (high << 4)).to(tl.uint8))
    tl.store(scales_out + groups, exponent.to(tl.uint8))


@triton.jit
def write(
    kv: tl.tensor,
    kv_stride: tl.tensor,
    kv_slots: tl.tensor,
    index: tl.tensor,
    index_stride: tl.tensor,
    index_slots: tl.tensor,
    latent: tl.tensor,
    latent_stride: tl.tensor,
    rope: tl.tensor,
    rope_stride: tl.tensor,
    key: tl.tensor,
    key_stride: tl.tensor,
    slots: tl.tensor,
    slot_words: tl.tensor,
    page_size: tl.tensor,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    ROPE_OFFSET: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    QUANTIZED: tl.constexpr,
    DIM: tl.constexpr,
    FP4: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    await_inputs(SM)
    token = tl.program_id(0).to(tl.int64)
    words = slots.to(tl.pointer_type(tl.int32)) + token * slot_words
    slot = tl.load(words)
    usable = (slot >= 0) & (tl.load(words + 1, slot_words == 2, 0) == 0)
    page, offset = (slot // page_size).to(tl.int64), slot % page_size

    if usable & (slot < kv_slots):
        row = kv.to(tl.pointer_type(tl.uint8)) + page * kv_stride + offset * ROW_BYTES
        _write_latent(row, latent + token * latent_stride, LATENT, QUANTIZED, SM)
        if ROW_BYTES > ROPE_OFFSET:
            columns = tl.arange(0, (ROW_BYTES - ROPE_OFFSET) // 2)
            tail = (row + ROPE_OFFSET).to(tl.pointer_type(tl.uint16)) + columns
            if ROPE:
                tl.store(tail, tl.load(rope + token * rope_stride + columns).to(tl.uint16, bitcast=True))
            else:
                tl.store(tail, 0)

    if usable & (slot < index_slots):
        start, source = index + page * index_stride, key + token * key_stride
        if FP4:
            scale_start = start + page_size * (DIM // 2)
            _write_fp4_key(start + offset * (DIM // 2), scale_start + offset * (DIM // FP4_GROUP), source, DIM)
        else:
            dims = tl.arange(0, DIM)[None, :]
            codes, scale = quantize_index(tl.load(source + dims), SM)
            tl.store(start + offset * DIM + dims, codes)
            tl.store((start + page_size * DIM).to(tl.pointer_type(tl.float32)) + offset + tl.arange(0, 1), scale)


def write_program(problem: Problem) -> Program:
    layout = problem.kv_layout
    return program(
        write,
        SIGNATURE,
        LATENT=layout.latent_dim,
        ROPE=layout.rope_dim,
        ROPE_OFFSET=layout.rope_offset,
        ROW_BYTES=problem.row_bytes,
        QUANTIZED=isinstance(layout, Fp8DsMla),
        DIM=problem.spec.index_dim,
        FP4=problem.index_format == INDEX_FP4,
    )


def variants(gpu: Gpu) -> list[Variant]:
    no_rope = example(rope_dim=0, traits=CacheTraits(padded_rows=True), index_format=INDEX_FP4)
    return [Variant(write_program(problem), problem) for problem in (example(), example(BF16), no_rope)]


def bind(binding: Binding) -> Write:
    launch, page_size = load(write_program(binding.problem), binding.device), binding.problem.page_size

    def run(args: WriteArgs) -> None:
        launch(
            args.slots.shape[0],
            1,
            kv=args.kv,
            kv_stride=host.page_bytes(args.kv),
            kv_slots=host.slot_count(args.kv),
            index=args.index,
            index_stride=host.page_bytes(args.index),
            index_slots=host.slot_count(args.index),
            latent=args.latent,
            latent_stride=host.row_stride(args.latent),
            rope=args.rope,
            rope_stride=host.row_stride(args.rope),
            key=args.index_key,
            key_stride=host.row_stride(args.index_key),
            slots=args.slots,
            slot_words=args.slots.element_size() // 4,
            page_size=page_size,
        )

    return run
