"""The lightning indexer over a paged FP8 cache.

Up to GROUP consecutive tokens of one request share each tile of keys. The blocks along x share the tiles of SPAN
tokens evenly, by their real lengths; y counts the spans.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.formats.base import alignment_of
from mla_dispatch.kernels.triton import host
from mla_dispatch.kernels.triton.common import await_inputs, dynamic_range, load_pages, locate, visible_rows
from mla_dispatch.kernels.triton.host import BatchView, Tile
from mla_dispatch.kernels.triton.launch import Launch, Program, blocks_that_fit, load, program
from mla_dispatch.kernels.triton.numerics import (
    FIRST_SM_WITH_E4M3,
    INFINITY,
    from_e4m3,
    head_scores,
    load_bf16,
    quantize_index,
)
from mla_dispatch.kernels.variant import Variant, example
from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.scores import Scores, ScoresArgs, width_of
from mla_dispatch.picking import Visibility
from mla_dispatch.probing.environment import Gpu
from mla_dispatch.problem import Problem

SPAN = tl.constexpr(256)
MOST_GROUP = 4

# By (large shared memory, the product's columns: tokens x heads).
TILES = {
    (True, 64): Tile(64, 4, 5, 4),
    (True, 128): Tile(64, 4, 5, 3),
    (True, 256): Tile(64, 4, 5, 2),
    (False, 64): Tile(64, 4, 5, 2),
    (False, 128): Tile(64, 4, 3, 2),
}

SIGNATURE = """
    index:*u8/{alignment} index_stride:i64/{alignment} num_pages:i32 q:*{query}/16 weights:*fp32/16
    batch:batch visibility:visibility out:*fp32 out_stride:i64
"""


@triton.jit
def load_queries(
    q: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    used: tl.tensor,
    DIM: tl.constexpr,
    QUANTIZE: tl.constexpr,
    SM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """As the product's right side [DIM, rows], and their weights."""
    gains, cells = tl.load(weights + rows, used, 0.0), rows[:, None] * DIM + tl.arange(0, DIM)[None, :]
    if QUANTIZE:
        codes, scales = quantize_index(load_bf16(q + cells, used[:, None], SM), SM)
        gains *= scales
    else:
        codes = tl.load(q.to(tl.pointer_type(tl.uint8)) + cells, used[:, None], 0)
    return tl.trans(from_e4m3(codes, SM)), gains


@triton.jit
def load_keys(
    start: tl.tensor, offsets: tl.tensor, cached: tl.tensor, DIM: tl.constexpr, PAGE_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The e4m3 bytes and the scales at `offsets` of the pages at `start`."""
    keys = tl.load((start + offsets * DIM)[:, None] + tl.arange(0, DIM)[None, :], cached[:, None], 0)
    return keys, tl.load((start + PAGE_SIZE * DIM).to(tl.pointer_type(tl.float32)) + offsets, cached, 0.0)


@triton.jit
def find_groups(
    batch: BatchView, token: tl.tensor, tokens: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The request, the size (0 if none) and the last token's `later` of the group that starts at each token.

    Groups are counted from a request's end, which `later` gives, so only its first may be short.
    """
    inside = tl.minimum(token, tokens - 1)
    request, later = locate(batch, inside)
    leads = token < tokens
    if GROUP > 1:
        before, _ = locate(batch, tl.maximum(inside - 1, 0))
        leads &= (token == 0) | (before != request) | (later % GROUP == GROUP - 1)
    size = tl.minimum(later % GROUP + 1, tokens - inside)
    return request, tl.where(leads, size, 0), later - size + 1


@triton.jit
def scores(
    index: tl.tensor,
    index_stride: tl.tensor,
    num_pages: tl.tensor,
    q: tl.tensor,
    weights: tl.tensor,
    batch: BatchView,
    visibility: Visibility,
    out: tl.tensor,
    out_stride: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    QUANTIZE: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    await_inputs(SM)
    span, width = tl.program_id(1) * SPAN + tl.arange(0, SPAN), batch.pages * PAGE_SIZE
    requests, sizes, laters = find_groups(batch, span, tokens, GROUP)
    lengths = tl.where(sizes > 0, visible_rows(batch, visibility, requests, laters, width), 0)
    ends = tl.cumsum(tl.cdiv(lengths, KEYS), 0)
    total = tl.max(ends)
    share = tl.cdiv(total, tl.num_programs(0))
    tile = tl.program_id(0) * share
    stop = tl.minimum(tile + share, total)

    members = tl.arange(0, GROUP)
    columns = tl.arange(0, GROUP * BLOCK_HEADS)
    while tile < stop:
        token = tl.program_id(1) * SPAN + tl.sum((ends <= tile).to(tl.int32))
        end = tl.min(tl.where(ends > tile, ends, total))
        request, size, later = find_groups(batch, token, tokens, GROUP)
        length = visible_rows(batch, visibility, request, later, width)
        origin = end - tl.cdiv(length, KEYS)
        rows_out = out + (token + members).to(tl.int64) * out_stride

        for first_head in range(0, HEADS, BLOCK_HEADS):
            member, head = columns // BLOCK_HEADS, first_head + columns % BLOCK_HEADS
            used = (member < size) & (head < HEADS)
            rows = (token + member).to(tl.int64) * HEADS + head
            queries, gains = load_queries(q, weights, rows, used, DIM, QUANTIZE, SM)

            for step in dynamic_range(tile - origin, tl.minimum(end, stop) - origin, num_stages=STAGES):
                positions = step * KEYS + tl.arange(0, KEYS)
                seen = positions < length
                if PAGE_SIZE % KEYS == 0:
                    page = load_pages(batch, request, tl.cast(step, tl.int32) // (PAGE_SIZE // KEYS), length > 0)
                    offsets = step % (PAGE_SIZE // KEYS) * KEYS + tl.arange(0, KEYS)
                else:
                    page = load_pages(batch, request, positions // PAGE_SIZE, seen)
                    offsets = positions % PAGE_SIZE
                cached = tl.broadcast_to(page, [KEYS]).to(tl.uint32) < num_pages.to(tl.uint32)
                keys, key_scales = load_keys(index + page.to(tl.int64) * index_stride, offsets, cached, DIM, PAGE_SIZE)
                products = head_scores(keys, queries, gains, SM)
                if HEADS % BLOCK_HEADS:  # ptxas may leave a constant padding query undefined, and no gain cancels a NaN
                    products = tl.where((head < HEADS)[None, :], products, 0.0)
                sums = tl.sum(tl.reshape(products, [KEYS, GROUP, BLOCK_HEADS]), 2)
                result = tl.where(cached[:, None], sums * key_scales[:, None], -INFINITY)
                targets = rows_out[None, :] + positions[:, None]
                wanted = seen[:, None] & (members < size)[None, :]
                if HEADS > BLOCK_HEADS:
                    result += tl.load(targets, wanted & (first_head > 0), 0.0)
                tl.store(targets, result, wanted)
            if HEADS > BLOCK_HEADS:
                tl.debug_barrier()
        tile = end


def signature(problem: Problem, quantize: bool) -> str:
    return SIGNATURE.format(alignment=alignment_of(problem.index_layout.page_bytes), query="bf16" if quantize else "u8")


def arguments(problem: Problem, args: ScoresArgs, width: int) -> dict[str, Any]:
    """Those of SIGNATURE."""
    index, out = args.index, args.out
    if out is None:
        out = torch.empty(args.batch.num_tokens, width, dtype=torch.float32, device=index.device)
    keys = {"index": index, "index_stride": index.stride(0), "num_pages": index.shape[0]}
    tokens = {"q": args.q, "weights": args.weights, "batch": host.batch_view(args.batch)}
    return {**keys, **tokens, "visibility": problem.visibility, "out": out, "out_stride": out.stride(0)}


def score_program(problem: Problem, gpu: Gpu | None, next_n: int, quantize: bool) -> tuple[Program, Tile]:
    """`next_n` is 0 for a ragged batch. `quantize` says that the query is bf16."""
    large = gpu is not None and gpu.shared_memory >= host.LARGE_SHARED_MEMORY and gpu.sm >= FIRST_SM_WITH_E4M3.value
    most_columns = max(columns for size, columns in TILES if size == large)
    block_heads = min(max(triton.next_power_of_2(problem.spec.index_heads), host.LEAST_DOT_SIZE), most_columns)
    group = min(triton.next_power_of_2(next_n or MOST_GROUP), MOST_GROUP, most_columns // block_heads)
    if problem.batch_invariant:  # one binary for every batch, so one order of summing
        group = 1
    tile = host.INTERPRETER_TILE if gpu is None else TILES[large, max(group * block_heads, 64)]
    return program(
        scores,
        signature(problem, quantize) + "tokens:i32",
        warps=tile.warps,
        HEADS=problem.spec.index_heads,
        DIM=problem.spec.index_dim,
        PAGE_SIZE=problem.index_layout.page_size,
        QUANTIZE=quantize,
        GROUP=group,
        BLOCK_HEADS=block_heads,
        KEYS=tile.keys,
        STAGES=tile.stages,
    ), tile


def variants(gpu: Gpu) -> list[Variant]:
    usual = example()
    cases = (
        (usual, 1, True),
        (usual, 1, False),
        (usual, 2, True),
        (usual, 0, True),
        (example(index_heads=32), 1, True),
        (example(index_heads=16), 1, True),
        (example(index_heads=32, page_size=16), 0, True),
        (example(index_heads=300, page_size=1), 1, True),
    )
    return [Variant(score_program(problem, gpu, next_n, bf16)[0], problem) for problem, next_n, bf16 in cases]


def bind(binding: Binding) -> Scores:
    problem, device, span = binding.problem, binding.device, SPAN.value

    @functools.cache
    def kernel_for(next_n: int, dtype: torch.dtype) -> tuple[Launch, int, int]:
        chosen, tile = score_program(problem, binding.gpu, next_n, dtype == torch.bfloat16)
        blocks = blocks_that_fit(chosen, binding.gpu.real_sm if binding.gpu else 0, tile.blocks_per_sm)
        return load(chosen, device, binding.gpu), tile.keys, blocks * host.sm_count(binding.gpu)

    def run(args: ScoresArgs) -> Tensor:
        batch = args.batch
        tokens, width = batch.num_tokens, width_of(problem, batch)
        launch, keys, resident = kernel_for(batch.next_n, args.q.dtype)
        given = arguments(problem, args, width)
        launch(min(resident, tokens * ceil_div(width, keys)), ceil_div(tokens, span), tokens=tokens, **given)
        return given["out"]

    return run
