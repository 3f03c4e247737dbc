"""The kernels before a vendor's indexer. backends/paging.py says what they do."""

import triton
import triton.language as tl

from mla_dispatch.facts import INDEX_FP4
from mla_dispatch.kernels.triton.common import (
    await_inputs_only,
    count_rows,
    dynamic_range,
    load_pages,
    locate,
    tokens_seen,
    visible_rows,
)
from mla_dispatch.kernels.triton.host import BatchView
from mla_dispatch.kernels.triton.launch import Program, program
from mla_dispatch.kernels.triton.numerics import FP4_GROUP, from_e4m3, load_bf16, quantize_fp4, quantize_index
from mla_dispatch.kernels.variant import Variant, example
from mla_dispatch.picking import Visibility
from mla_dispatch.probing.environment import Gpu
from mla_dispatch.problem import Problem

ROWS = tl.constexpr(16)  # of a query in a block
CELLS = tl.constexpr(1024)  # of a table in a step


@triton.jit
def quantize_query(
    q: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    padded: tl.tensor,
    values_out: tl.tensor,
    scales_out: tl.tensor,
    weights_out: tl.tensor,
    DIM: tl.constexpr,
    E4M3: tl.constexpr,
    FP4: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """E4M3 says that `q` is so already. An FP8 query's scales go into the weights."""
    await_inputs_only(SM)
    rows, dims = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, DIM)[None, :]
    inside, given = rows < tokens.to(tl.int64) * padded, rows // padded * heads + rows % padded
    used, values_out = inside & (rows % padded < heads), values_out.to(tl.pointer_type(tl.uint8))
    gains = tl.load(weights + given, used, 0.0)
    if E4M3:
        codes = tl.load(q.to(tl.pointer_type(tl.uint8)) + given[:, None] * DIM + dims, used[:, None], 0)
        values = from_e4m3(codes, SM).to(tl.float32)
    else:
        values = load_bf16(q + given[:, None] * DIM + dims, used[:, None], SM)
    if FP4:
        pairs, exponents = quantize_fp4(values)
        tl.store(values_out + rows[:, None] * (DIM // 2) + tl.arange(0, DIM // 2)[None, :], pairs, inside[:, None])
        groups = rows[:, None] * (DIM // FP4_GROUP) + tl.arange(0, DIM // FP4_GROUP)[None, :]
        tl.store(scales_out.to(tl.pointer_type(tl.uint8)) + groups, exponents, inside[:, None])
    else:
        if not E4M3:
            codes, scales = quantize_index(values, SM)
            gains *= scales
        tl.store(values_out + rows[:, None] * DIM + dims, codes, inside[:, None])
    tl.store(weights_out + rows, gains, inside)


@triton.jit
def fill_rows(
    batch: BatchView,
    visibility: Visibility,
    page_size: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    per_row: tl.tensor,
    least: tl.tensor,
    lengths: tl.tensor,
    requests: tl.tensor,
    table: tl.tensor,
    copies: tl.tensor,
    SM: tl.constexpr,
) -> None:
    await_inputs_only(SM)
    row, length = tl.program_id(0), 0
    if row < rows:
        request, _ = locate(batch, first + row * per_row)
        length = tl.minimum(count_rows(visibility, tokens_seen(batch, request, 0)), batch.pages * page_size)
        length = tl.maximum(length, least)
        tl.store(requests + row, request)
        for start in dynamic_range(0, batch.pages * copies, CELLS):
            places = start + tl.arange(0, CELLS)
            pages = load_pages(batch, request, places, places < batch.pages)
            tl.store(table + row.to(tl.int64) * batch.pages + places, pages, places < batch.pages)
    tl.store(lengths + row * per_row + tl.arange(0, 2), length, tl.arange(0, 2) < per_row)


@triton.jit
def gather(
    index: tl.tensor,
    index_stride: tl.tensor,
    num_pages: tl.tensor,
    batch: BatchView,
    visibility: Visibility,
    request: tl.tensor,
    first: tl.tensor,
    tokens: tl.tensor,
    keys: tl.tensor,
    scales: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    KEY_BYTES: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Copies only the pages that the request has."""
    await_inputs_only(SM)
    block, blocks, width = tl.program_id(0), tl.num_programs(0), batch.pages * PAGE_SIZE
    for start in dynamic_range(block * CELLS, tokens, blocks * CELLS):
        token = start + tl.arange(0, CELLS)
        owner, later = locate(batch, first + tl.minimum(token, tokens - 1))
        tl.store(starts + token, 0, token < tokens)
        tl.store(ends + token, tl.maximum(visible_rows(batch, visibility, owner, later, width), 1), token < tokens)
    length = tl.maximum(visible_rows(batch, visibility, request, 0, width), 1)
    of_keys, of_scales = tl.arange(0, PAGE_SIZE * KEY_BYTES), tl.arange(0, PAGE_SIZE * 4)
    for place in dynamic_range(block, tl.cdiv(length, PAGE_SIZE), blocks):
        page = tl.minimum(tl.maximum(load_pages(batch, request, place, length > 0), 0), num_pages - 1)
        source, target = index + page.to(tl.int64) * index_stride, place.to(tl.int64) * PAGE_SIZE
        tl.store(keys + target * KEY_BYTES + of_keys, tl.load(source + of_keys))
        tl.store(scales + target * 4 + of_scales, tl.load(source + PAGE_SIZE * KEY_BYTES + of_scales))


FILL_ROWS = program(
    fill_rows,
    """batch:batch visibility:visibility page_size:i32 first:i32 rows:i32 per_row:i32 least:i32 lengths:*i32
    requests:*i32 table:*i32 copies:i32""",
)


def quantize_program(problem: Problem, e4m3: bool) -> Program:
    signature = f"""q:*{"u8" if e4m3 else "bf16"}/16 weights:*fp32 tokens:i32 heads:i32 padded:i32 values_out:*u8/16
    scales_out:*u8 weights_out:*fp32"""
    fp4 = problem.index_format == INDEX_FP4
    return program(quantize_query, signature, DIM=problem.spec.index_dim, E4M3=e4m3, FP4=fp4)


def gather_program(problem: Problem) -> Program:
    signature = """index:*u8/16 index_stride:i64/16 num_pages:i32 batch:batch visibility:visibility request:i32
    first:i32 tokens:i32 keys:*u8/16 scales:*u8/16 starts:*i32 ends:*i32"""
    return program(
        gather, signature, PAGE_SIZE=problem.index_layout.page_size, KEY_BYTES=problem.index_layout.key_bytes
    )


def variants(gpu: Gpu) -> list[Variant]:
    quantizers = quantize_program(example(), False), quantize_program(example(index_format=INDEX_FP4), True)
    return [Variant(found) for found in (*quantizers, FILL_ROWS, gather_program(example()))]
