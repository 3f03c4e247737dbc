"""An exact radix select, fused with the page lookup.

Each row is cut into chunks, one for each block along y. Steps 0 to 3 each count one byte of the scores that match
the threshold found so far; step 4 writes the chosen slots in the order of their positions. A launch runs the steps
from `first_step` up to `end_step`: one at a time, or all five if a row is one chunk. There are no atomics.
"""

import torch
import triton
import triton.language as tl

from mla_dispatch.inputs import cache
from mla_dispatch.kernels.triton import host
from mla_dispatch.kernels.triton.common import await_inputs, dynamic_range, locate, visible_length
from mla_dispatch.kernels.triton.launch import load, program
from mla_dispatch.kernels.variant import Variant, example
from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.top_k import TopK, TopKArgs
from mla_dispatch.probing.environment import Gpu

DIGITS = tl.constexpr(4)
BINS = tl.constexpr(256)
MAX_SLOTS = tl.constexpr(cache.MAX_SLOTS)
MOST_CHUNKS = 32
BLOCK_SCORES = 2048
BLOCKS_PER_SM = 2

# `counts` is int32 [rows, chunks, DIGITS, BINS].
SIGNATURE = (
    "first_step:i32 end_step:i32 scores:*fp32 score_stride:i64 counts:*i32/16 out:*i32 topk:i32 page_size:i32"
    + host.BATCH
)


@triton.jit
def _load_keys(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Unsigned integers in the scores' order. Zeros tie, and NaN is the largest."""
    bits = tl.load(pointers, mask, 0.0).to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    signed = tl.where(size > 0x7F800000, 0x7FFFFFFF, tl.where(bits < 0, -size, size))
    return signed.to(tl.uint32, bitcast=True) ^ 0x80000000


@triton.jit
def _count_digit(
    row: tl.tensor, start: tl.tensor, stop: tl.tensor, threshold: tl.tensor, shift: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    histogram = tl.zeros([BINS], tl.int32)
    for first in dynamic_range(start, stop, BLOCK):
        positions = first + tl.arange(0, BLOCK)
        keys = _load_keys(row + positions, positions < stop)
        matches = (positions < stop) & (((keys ^ threshold) >> shift) < BINS)
        histogram += tl.histogram(((keys >> shift) % BINS).to(tl.int32), BINS, mask=matches)
    return histogram


@triton.jit
def _store_slots(
    targets: tl.tensor,
    positions: tl.tensor,
    chosen: tl.tensor,
    pages: tl.tensor,
    page_step: tl.tensor,
    page_size: tl.tensor,
) -> None:
    page = tl.load(pages + (positions // page_size).to(tl.int64) * page_step, chosen, -1)
    slots = page.to(tl.int64) * page_size + positions % page_size
    tl.store(targets, tl.where((page >= 0) & (slots <= MAX_SLOTS), slots, -1).to(tl.int32), chosen)


@triton.jit
def top_k(
    first_step: tl.tensor,
    end_step: tl.tensor,
    scores: tl.tensor,
    score_stride: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    topk: tl.tensor,
    page_size: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    page_step: tl.tensor,
    seq_lens: tl.tensor,
    length_step: tl.tensor,
    token_map: tl.tensor,
    map_stride: tl.tensor,
    next_n: tl.tensor,
    width: tl.tensor,
    MAX_CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    await_inputs(SM)
    token, chunk, chunks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    request, later = locate(token, token_map, map_stride, next_n)
    length = visible_length(seq_lens, length_step, request, later, width)
    pages = table + request.to(tl.int64) * table_stride
    row = scores + token.to(tl.int64) * score_stride
    row_out = out + token.to(tl.int64) * topk
    row_counts = counts + token.to(tl.int64) * chunks * (DIGITS * BINS)

    if length <= topk:
        if end_step > DIGITS:
            for first in dynamic_range(chunk * BLOCK, topk, chunks * BLOCK):
                columns = first + tl.arange(0, BLOCK)
                _store_slots(row_out + columns, columns, columns < length, pages, page_step, page_size)
                tl.store(row_out + columns, -1, (columns >= length) & (columns < topk))
        return

    stretch = tl.cdiv(length, chunks * BLOCK) * BLOCK
    start = chunk * stretch
    stop = tl.minimum(start + stretch, length)
    if start >= length:
        return

    bins, others = tl.arange(0, BINS), tl.arange(0, MAX_CHUNKS)[:, None]
    threshold = tl.full([], 0, tl.uint32)
    ties_wanted = topk
    above = 0  # of the scores in earlier chunks, how many are above the threshold
    ties = 0  # and how many equal it
    for step in dynamic_range(0, tl.minimum(end_step, DIGITS)):
        shift = tl.cast(24 - 8 * step, tl.uint32)
        if step >= first_step:
            histogram = _count_digit(row, start, stop, threshold, shift, BLOCK)
            tl.store(row_counts + (chunk * DIGITS + step) * BINS + bins, histogram)
            tl.debug_barrier()
        if step + 1 < end_step:
            by_chunk = tl.load(
                row_counts + (others * DIGITS + step) * BINS + bins[None, :], others * stretch < length, 0
            )
            totals, earlier = tl.sum(by_chunk, 0), tl.sum(tl.where(others < chunk, by_chunk, 0), 0)
            below = tl.cumsum(totals, 0) - totals
            digit = tl.sum((tl.sum(totals) - below >= ties_wanted).to(tl.int32)) - 1
            threshold |= digit.to(tl.uint32) << shift
            ties_wanted -= tl.sum(tl.where(bins > digit, totals, 0))
            above += tl.sum(tl.where(bins > digit, earlier, 0))
            ties = tl.sum(tl.where(bins == digit, earlier, 0))

    if end_step > DIGITS:
        for first in dynamic_range(start, stop, BLOCK):
            positions = first + tl.arange(0, BLOCK)
            inside = positions < stop
            keys = _load_keys(row + positions, inside)
            is_above, is_tie = inside & (keys > threshold), inside & (keys == threshold)
            flags = is_above.to(tl.int32) | (is_tie.to(tl.int32) << 16)  # two counts for one scan
            running = tl.cumsum(flags, 0)
            tie_rank = ties + (running >> 16)
            places = above + (running & 0xFFFF) + tl.minimum(tie_rank, ties_wanted) - 1
            chosen = (is_above | (is_tie & (tie_rank <= ties_wanted))) & (places < topk)
            _store_slots(row_out + places, positions, chosen, pages, page_step, page_size)
            both = tl.sum(flags)
            above += both & 0xFFFF
            ties += both >> 16


PROGRAM = program(top_k, SIGNATURE, warps=8, MAX_CHUNKS=MOST_CHUNKS, BLOCK=BLOCK_SCORES)


def variants(gpu: Gpu) -> list[Variant]:
    return [Variant(PROGRAM, example())]


def bind(binding: Binding) -> TopK:
    device, topk, page_size = binding.device, binding.problem.spec.topk, binding.problem.page_size
    launch, resident = load(PROGRAM, device), BLOCKS_PER_SM * host.sm_count(binding.gpu)
    steps, chunk_counts = DIGITS.value + 1, DIGITS.value * BINS.value

    def run(args: TopKArgs) -> None:
        scores, batch = args.scores, args.batch
        tokens, width = batch.num_tokens, min(scores.shape[1], batch.block_table.shape[1] * page_size)
        chunks = max(1, min(resident // tokens, width // BLOCK_SCORES, MOST_CHUNKS))
        counts = torch.empty(tokens * chunks * chunk_counts, dtype=torch.int32, device=device)
        at_once = steps if chunks == 1 else 1  # chunks see each other's counts only between launches
        for step in range(0, steps, at_once):
            launch(
                tokens,
                chunks,
                first_step=step,
                end_step=step + at_once,
                scores=scores,
                score_stride=scores.stride(0),
                counts=counts,
                out=args.out,
                topk=topk,
                page_size=page_size,
                **host.batch_arguments(batch, width),
            )

    return run
