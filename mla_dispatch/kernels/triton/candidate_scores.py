"""The indexer over each token's candidate blocks alone, so that its cost does not grow with the context.

No two tokens share their keys. A block takes one token, and every n-th tile of its candidates.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.kernels.triton import host
from mla_dispatch.kernels.triton.common import await_inputs, dynamic_range, load_pages, locate, visible_rows
from mla_dispatch.kernels.triton.host import BatchView, Tile
from mla_dispatch.kernels.triton.launch import Program, load, program
from mla_dispatch.kernels.triton.numerics import INFINITY, head_scores
from mla_dispatch.kernels.triton.scores import arguments, load_keys, load_queries, signature
from mla_dispatch.kernels.variant import Variant, example
from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.scores import QUERY_DTYPES, Scores, ScoresArgs
from mla_dispatch.picking import Visibility
from mla_dispatch.probing.environment import Gpu
from mla_dispatch.problem import Problem

TILE = Tile(128, 4, 4, 2)


@triton.jit
def candidate_scores(
    index: tl.tensor,
    index_stride: tl.tensor,
    num_pages: tl.tensor,
    q: tl.tensor,
    weights: tl.tensor,
    batch: BatchView,
    visibility: Visibility,
    out: tl.tensor,
    out_stride: tl.tensor,
    candidates: tl.tensor,
    blocks: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    QUANTIZE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    await_inputs(SM)
    token, head = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_HEADS)
    request, later = locate(batch, tl.program_id(0))
    length = visible_rows(batch, visibility, request, later, batch.pages * PAGE_SIZE)
    queries, gains = load_queries(q, weights, token * heads + head, head < heads, DIM, QUANTIZE, SM)
    for first in dynamic_range(tl.program_id(1) * KEYS, blocks * SIZE, tl.num_programs(1) * KEYS, num_stages=STAGES):
        columns = (first + tl.arange(0, KEYS)).to(tl.uint32)
        inside = columns < (blocks * SIZE).to(tl.uint32)
        block = tl.load(candidates + token * blocks + columns // SIZE, inside, -1).to(tl.uint32)
        entries = tl.minimum(block, length.to(tl.uint32)) * SIZE + columns % SIZE
        page = load_pages(batch, request, entries // PAGE_SIZE, entries < length.to(tl.uint32))
        cached = page.to(tl.uint32) < num_pages.to(tl.uint32)
        start, offsets = index + page.to(tl.int64) * index_stride, (entries % PAGE_SIZE).to(tl.int32)
        keys, key_scales = load_keys(start, offsets, cached, DIM, PAGE_SIZE)
        result = tl.sum(head_scores(keys, queries, gains, SM), 1) * key_scales
        tl.store(out + token * out_stride + columns, tl.where(cached, result, -INFINITY), inside)


def candidate_program(problem: Problem, tile: Tile, quantize: bool) -> Program:
    return program(
        candidate_scores,
        signature(problem, quantize) + "candidates:*i32 blocks:i32 heads:i32",
        warps=tile.warps,
        DIM=problem.spec.index_dim,
        PAGE_SIZE=problem.index_layout.page_size,
        QUANTIZE=quantize,
        SIZE=problem.spec.candidate_block_size,
        BLOCK_HEADS=max(triton.next_power_of_2(problem.spec.index_heads), host.LEAST_DOT_SIZE),
        KEYS=tile.keys,
        STAGES=tile.stages,
    )


def variants(gpu: Gpu) -> list[Variant]:
    usual, widest = (example(index_heads=heads, candidate_blocks=2048, candidate_block_size=8) for heads in (32, 128))
    return [
        Variant(candidate_program(problem, TILE, bf16), problem) for problem, bf16 in ((usual, True), (widest, False))
    ]


def bind(binding: Binding) -> Scores:
    problem, gpu, spec = binding.problem, binding.gpu, binding.problem.spec
    tile = host.INTERPRETER_TILE if gpu is None else TILE
    launches = {
        dtype: load(candidate_program(problem, tile, dtype == torch.bfloat16), binding.device, gpu)
        for dtype in QUERY_DTYPES
    }
    tiles, resident = ceil_div(problem.candidate_columns, tile.keys), tile.blocks_per_sm * host.sm_count(gpu)

    def run(args: ScoresArgs) -> Tensor:
        tokens, given = args.batch.num_tokens, arguments(problem, args, problem.candidate_columns)
        splits = min(tiles, triton.next_power_of_2(ceil_div(resident, tokens)))
        launch = launches[args.q.dtype]
        launch(
            tokens, splits, candidates=args.candidates, blocks=spec.candidate_blocks, heads=spec.index_heads, **given
        )
        return given["out"]

    return run
