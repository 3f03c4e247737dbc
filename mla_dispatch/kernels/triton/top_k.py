"""An exact radix select, fused with the page lookup.

Each row is cut into chunks, one for each block along y. Steps 0 to 3 each count one byte of the scores that match
the threshold found so far; step 4 writes the chosen slots in the order of their positions. A launch runs the steps
from `first_step` up to `end_step`: one at a time, or all five if a row is one chunk. There are no atomics.
"""

import torch
import triton
import triton.language as tl

from mla_dispatch.kernels.triton import host
from mla_dispatch.kernels.triton.common import (
    await_inputs,
    capped,
    count_rows,
    dynamic_range,
    locate,
    slots_of_rows,
    tokens_seen,
)
from mla_dispatch.kernels.triton.host import BatchView
from mla_dispatch.kernels.triton.launch import load, program
from mla_dispatch.kernels.triton.numerics import ordered
from mla_dispatch.kernels.variant import Variant, example
from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.top_k import TopK, TopKArgs
from mla_dispatch.picking import Picking
from mla_dispatch.probing.environment import Gpu

DIGITS = tl.constexpr(4)
BINS = tl.constexpr(256)
MOST_CHUNKS = 32
BLOCK_SCORES = 2048
BLOCKS_PER_SM = 2

# `counts` is int32 [rows, chunks, DIGITS, BINS].
SIGNATURE = """
    first_step:i32 end_step:i32 scores:*fp32 score_stride:i64 width:i32 counts:*i32/16 batch:batch picking:picking
    page_size:i32 out:*i32 positions:*i32 want_positions:i32
"""


@triton.jit
def _load_keys(row: tl.tensor, at: tl.tensor, stop: tl.tensor, length: tl.tensor, picking: Picking) -> tl.tensor:
    """Unsigned integers in the scores' order, with the forced keys above them all."""
    keys = tl.minimum(ordered(tl.load(row + at, at < stop, 0.0)), 0x7FFFFFFE)
    keys = tl.where((at < picking.first) | (at >= length - picking.last), 0x7FFFFFFF, keys)
    return keys.to(tl.uint32, bitcast=True) ^ 0x80000000


@triton.jit
def _store_tokens(results: tl.tuple, columns: tl.tensor, tokens: tl.tensor, mask: tl.tensor) -> None:
    """The slots of `tokens`, and those positions themselves if they are wanted. -1 stands for no token."""
    batch, request, page_size, out, positions, want_positions = results
    tl.store(out + columns, slots_of_rows(batch, request, tokens, page_size, mask), mask)
    tl.store(positions + columns, tokens, mask & (want_positions != 0))


@triton.jit
def top_k(
    first_step: tl.tensor,
    end_step: tl.tensor,
    scores: tl.tensor,
    score_stride: tl.tensor,
    width: tl.tensor,
    counts: tl.tensor,
    batch: BatchView,
    picking: Picking,
    page_size: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    want_positions: tl.tensor,
    MAX_CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    await_inputs(SM)
    token, chunk, chunks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    request, later = locate(batch, token)
    seen, topk, group = capped(batch, tokens_seen(batch, request, later)), picking.count, picking.group
    if group > 1:
        seen = tl.minimum(seen, batch.pages * page_size)
    length = tl.minimum(count_rows(picking.visibility, seen), width)
    row = scores + token.to(tl.int64) * score_stride
    row_counts = counts + token.to(tl.int64) * chunks * (DIGITS * BINS)
    row_start = token.to(tl.int64) * picking.width
    results = batch, request, page_size, out + row_start, positions + row_start, want_positions

    if end_step > DIGITS:  # what no score decides: a row that takes every key, the tail, and the padding
        picked = tl.minimum(length, topk) * group
        tail = tl.where(group > 1, group - 1 + picking.visibility.lag, 0)
        end = tl.maximum(tl.minimum(seen, length * group + tail), length * group)
        for first in dynamic_range(tl.where(length > topk, picked, 0) + chunk * BLOCK, picking.width, chunks * BLOCK):
            columns = first + tl.arange(0, BLOCK)
            tokens = columns + length * group - picked
            _store_tokens(results, columns, tl.where(tokens < end, tokens, -1), columns < picking.width)
    if length <= topk:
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
            histogram = tl.zeros([BINS], tl.int32)
            for first in dynamic_range(start, stop, BLOCK):
                at = first + tl.arange(0, BLOCK)
                keys = _load_keys(row, at, stop, length, picking)
                matches = (at < stop) & (((keys ^ threshold) >> shift) < BINS)
                histogram += tl.histogram(((keys >> shift) % BINS).to(tl.int32), BINS, mask=matches)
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
            at = first + tl.arange(0, BLOCK)
            inside, keys = at < stop, _load_keys(row, at, stop, length, picking)
            is_above, is_tie = inside & (keys > threshold), inside & (keys == threshold)
            flags = is_above.to(tl.int32) | (is_tie.to(tl.int32) << 16)  # two counts for one scan
            running = tl.cumsum(flags, 0)
            tie_rank = ties + (running >> 16)
            places = above + (running & 0xFFFF) + tl.minimum(tie_rank, ties_wanted) - 1
            chosen = (is_above | (is_tie & (tie_rank <= ties_wanted))) & (places < topk)
            for member in dynamic_range(0, group):
                _store_tokens(results, places * group + member, at * group + member, chosen)
            both = tl.sum(flags)
            above += both & 0xFFFF
            ties += both >> 16


PROGRAM = program(top_k, SIGNATURE, warps=8, MAX_CHUNKS=MOST_CHUNKS, BLOCK=BLOCK_SCORES)


def variants(gpu: Gpu) -> list[Variant]:
    return [Variant(PROGRAM, example())]


def bind(binding: Binding) -> TopK:
    device, picking, page_size = binding.device, binding.problem.picking, binding.problem.page_size
    launch, resident = load(PROGRAM, device, binding.gpu), BLOCKS_PER_SM * host.sm_count(binding.gpu)
    steps, chunk_counts = DIGITS.value + 1, DIGITS.value * BINS.value

    def run(args: TopKArgs) -> None:
        scores, batch, view = args.scores, args.batch, host.batch_view(args.batch)
        tokens, width = batch.num_tokens, min(scores.shape[1], batch.block_table.shape[1] * page_size // picking.group)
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
                width=width,
                counts=counts,
                batch=view,
                picking=picking,
                page_size=page_size,
                out=args.out,
                positions=args.out if args.positions is None else args.positions,
                want_positions=int(args.positions is not None),
            )

    return run
