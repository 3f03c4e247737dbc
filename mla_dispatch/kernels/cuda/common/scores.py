"""The host's side of scores.cuh."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.kernels.cuda.build import Program
from mla_dispatch.kernels.cuda.common.batch import batch_arguments
from mla_dispatch.kernels.cuda.launch import Kernel, load
from mla_dispatch.kernels.variant import Variant, example
from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.scores import Scores, ScoresArgs
from mla_dispatch.problem import Problem

ARGUMENTS = """
    index:pointer q:pointer weights:pointer out:pointer table:pointer seq_lens:pointer requests:pointer later:pointer
    index_stride:i64 out_stride:i64 table_stride:i64 page_step:i64 length_step:i64
    num_pages:i32 tokens:i32 next_n:i32 width:i32 blocks:i32
"""
TILE_KEYS = 64
MOST_GROUP = 4  # tokens that share a tile of keys
UNEVEN = 0  # in place of a group size: the kernel forms the largest groups that it can, and any token may start one
LIGHT_TILES_PER_SM = 16  # with so few, reading a large group's queries takes longer than reading the keys again
LEAST_BLOCK_TILES = 2  # each block reads the whole query, which one tile does not pay for

STAGE_BYTES = 17 * 128  # a warp's 16 keys and their scales
UNIT_BYTES = 16


class Design(NamedTuple):
    """What sets one kernel apart, for one problem."""

    source: str
    stages: int
    warpgroups: Callable[[int], int]  # by the products' columns: tokens x heads
    most_group: int = MOST_GROUP
    defines: tuple[tuple[str, int], ...] = ()


def padded_heads(problem: Problem) -> int:
    return 32 if problem.spec.index_heads <= 32 else 64


def group_sizes(next_n: int, most_group: int = MOST_GROUP) -> list[int]:
    """The groups that a request's tokens may be cut into, smallest first. `next_n` is 0 for a ragged batch."""
    even = [size for size in range(1, min(next_n, most_group) + 1) if next_n % size == 0]
    return even if next_n in even else [*even, UNEVEN]


def program(design: Design, problem: Problem, group_size: int, quantize: bool) -> Program:
    """`quantize` says that the query is bf16."""
    group = design.most_group if group_size == UNEVEN else group_size
    columns = padded_heads(problem)
    warpgroups = design.warpgroups(group * columns)
    threads = 128 * warpgroups
    defines = {
        "HEADS": problem.spec.index_heads,
        "PAGE_SIZE": problem.page_size,
        "QUANTIZE": quantize,
        "GROUP": group,
        "WHOLE_GROUPS": group_size != UNEVEN,
        "WARPGROUPS": warpgroups,
        "STAGES": design.stages,
    }
    queries, rings = group * columns * problem.index_layout.row_bytes, threads // 32 * design.stages * STAGE_BYTES
    shared_bytes = queries + rings + threads * UNIT_BYTES + 128
    return Program(design.source, ARGUMENTS, threads, shared_bytes, (*defines.items(), *design.defines))


def variants_of(design_for: Callable[[Problem], Design]) -> list[Variant]:
    return [
        Variant(program(design_for(problem), problem, group, quantize), problem)
        for problem, quantize in ((example(), True), (example(index_heads=24, page_size=48), False))
        for group in range(design_for(problem).most_group + 1)
    ]


def bind_design(binding: Binding, design: Design) -> Scores:
    assert binding.gpu is not None
    problem, device, sm_count = binding.problem, binding.device, binding.gpu.sm_count

    @functools.cache
    def kernels_for(next_n: int, dtype: torch.dtype) -> list[tuple[Kernel, int, int]]:
        """All of them at once, so that no later batch size meets a compile."""
        groups = group_sizes(next_n, design.most_group)
        programs = {group: program(design, problem, group, dtype == torch.bfloat16) for group in groups}
        return [(load(chosen, binding), group or 1, chosen.threads) for group, chosen in programs.items()]

    @functools.lru_cache(maxsize=4096)
    def launch_for(tokens: int, width: int, next_n: int, dtype: torch.dtype) -> tuple[Kernel, int, int]:
        """The kernel, its blocks in all, and those for each span of units."""
        kernels, tiles = kernels_for(next_n, dtype), ceil_div(width, TILE_KEYS)
        light = (found for found in kernels if tokens // found[1] * tiles <= LIGHT_TILES_PER_SM * sm_count)
        kernel, tokens_per_unit, span = next(light, kernels[-1])
        units = tokens // tokens_per_unit
        blocks = min(sm_count, ceil_div(units * tiles, LEAST_BLOCK_TILES))
        return kernel, blocks * ceil_div(units, span), blocks

    def run(args: ScoresArgs) -> Tensor:
        index, batch, out = args.index, args.batch, args.out
        tokens, width = batch.num_tokens, batch.block_table.shape[1] * problem.page_size
        if out is None:
            out = torch.empty(tokens, width, dtype=torch.float32, device=device)
        kernel, grid, blocks = launch_for(tokens, width, batch.next_n, args.q.dtype)
        kernel(
            grid,
            index=index.data_ptr(),
            index_stride=index.stride(0),
            num_pages=index.shape[0],
            q=args.q.data_ptr(),
            weights=args.weights.data_ptr(),
            out=out.data_ptr(),
            out_stride=out.stride(0),
            tokens=tokens,
            width=width,
            blocks=blocks,
            **batch_arguments(batch),
        )
        return out

    return run
