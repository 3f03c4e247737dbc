"""The host's side of scores.cuh."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.kernels.cuda.build import Program
from mla_dispatch.kernels.cuda.common.batch import batch_arguments, visibility_defines
from mla_dispatch.kernels.cuda.launch import Kernel, load
from mla_dispatch.kernels.variant import Variant, example
from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.scores import ScoresArgs, width_of
from mla_dispatch.problem import Problem

ARGUMENTS = """
    index:pointer q:pointer weights:pointer out:pointer table:pointer seq_lens:pointer requests:pointer later:pointer
    most_seen:pointer cleared:pointer index_stride:i64 out_stride:i64 table_stride:i64 page_step:i64 length_step:i64
    num_pages:i32 first_token:i32 tokens:i32 next_n:i32 width:i32 blocks:i32 least_keys:i32 most_keys:i32
    num_requests:i32 warmed_pages:i32
"""
TILE_KEYS = 64
MOST_GROUP = 4  # tokens that share a tile of keys
UNEVEN = 0  # in place of a group size: the kernel forms the largest groups that it can, and any token may start one
LIGHT_TILES_PER_SM = 16  # with so few, reading a large group's queries takes longer than reading the keys again
LEAST_BLOCK_TILES = 2  # each block reads the whole query, which one tile does not pay for

WARMED_KEYS = 192  # by each block
MOST_KEYS = 2**31 - 1

STAGE_BYTES = 17 * 128  # a warp's 16 keys and their scales
UNIT_BYTES = 16
SPILL_BYTES = 4  # one word, which a group of three tokens with 64 heads has no register for


class Block(NamedTuple):
    warpgroups: int
    stages: int  # of each warp's ring
    least_shared_bytes: int = 0


class Design(NamedTuple):
    """What sets one kernel apart, for one problem."""

    source: str
    block: Callable[[int, int], Block]  # by a unit's tokens and heads
    most_group: int = MOST_GROUP
    defines: tuple[tuple[str, int], ...] = ()
    uneven_span: int = 1  # the least tokens that are scheduled together, where most of them start no unit
    weaves: bool = False  # has sm90/scores_woven.cuh


def padded_heads(problem: Problem) -> int:
    return next(columns for columns in (16, 32, 64) if problem.spec.index_heads <= columns)


def group_sizes(next_n: int, most_group: int = MOST_GROUP) -> list[int]:
    """The groups that a request's tokens may be cut into, smallest first. `next_n` is 0 for a ragged batch."""
    even = [size for size in range(1, min(next_n, most_group) + 1) if next_n % size == 0]
    return even if next_n in even else [*even, UNEVEN]


def program(design: Design, problem: Problem, group_size: int, quantize: bool) -> Program:
    """`quantize` says that the query is bf16."""
    group = design.most_group if group_size == UNEVEN else group_size
    columns = padded_heads(problem)
    warpgroups, stages, least_shared_bytes = design.block(group, columns)
    threads = 128 * warpgroups
    units_each = ceil_div(design.uneven_span, threads) if group_size == UNEVEN else 1
    defines = {
        "HEADS": problem.spec.index_heads,
        "PAGE_KEYS": problem.index_layout.page_size,
        **visibility_defines(problem.visibility),
        "QUANTIZE": quantize,
        "GROUP": group,
        "WHOLE_GROUPS": group_size != UNEVEN,
        "WARPGROUPS": warpgroups,
        "STAGES": stages,
        "UNITS_EACH": units_each,
        "WEAVES": design.weaves and group == MOST_GROUP,
    }
    queries = group * columns * problem.index_layout.row_bytes
    rings = threads // 32 * stages * STAGE_BYTES
    shared_bytes = max(queries + rings + units_each * threads * UNIT_BYTES + 128 * (units_each + 2), least_shared_bytes)
    fixed = (*defines.items(), *design.defines)
    return Program(design.source, ARGUMENTS, threads, shared_bytes, fixed, harmless_spill_bytes=SPILL_BYTES)


def span_of(program: Program) -> int:
    return program.threads * dict(program.defines)["UNITS_EACH"]


def variants_of(design_for: Callable[[Problem], Design]) -> list[Variant]:
    cases = [
        (problem, group, quantize)
        for problem, quantize in ((example(), True), (example(index_heads=24, page_size=48), False))
        for group in range(design_for(problem).most_group + 1)
    ]
    cases.append((example(index_heads=16, index_ratio=4, index_groups="own"), UNEVEN, True))
    return [Variant(program(design_for(case[0]), *case), case[0]) for case in cases]


def bind_design(binding: Binding, design: Design) -> Callable[..., Tensor]:
    assert binding.gpu is not None
    problem, device, sm_count = binding.problem, binding.device, binding.gpu.sm_count

    @functools.cache
    def kernels_for(next_n: int, dtype: torch.dtype) -> list[tuple[Kernel, int, int]]:
        """All of them at once, so that no later batch size meets a compile."""
        groups = group_sizes(next_n, design.most_group)
        programs = {group: program(design, problem, group, dtype == torch.bfloat16) for group in groups}
        return [(load(chosen, binding), group or 1, span_of(chosen)) for group, chosen in programs.items()]

    @functools.lru_cache(maxsize=4096)
    def launch_for(tokens: int, width: int, next_n: int, dtype: torch.dtype) -> tuple[Kernel, int, int]:
        """The kernel, its blocks in all, and those for each span of units."""
        kernels, tiles = kernels_for(next_n, dtype), ceil_div(width, TILE_KEYS)
        light = (found for found in kernels if tokens // found[1] * tiles <= LIGHT_TILES_PER_SM * sm_count)
        kernel, tokens_per_unit, span = next(light, kernels[-1])
        units = tokens // tokens_per_unit
        blocks = min(sm_count, ceil_div(units * max(tiles, 1), LEAST_BLOCK_TILES))
        return kernel, blocks * ceil_div(units, span), blocks

    def run(args: ScoresArgs, only_fitting: bool = False, cleared: int = 0) -> Tensor:
        """With `only_fitting`, `out` may be narrower than the table, and a row that would not fit is left alone."""
        index, batch, out = args.index, args.batch, args.out
        tokens, width = batch.num_tokens, width_of(problem, batch)
        if out is None:
            out = torch.empty(tokens, width, dtype=torch.float32, device=device)
        if only_fitting:
            width = out.shape[1]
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
            cleared=cleared,
            first_token=0,
            tokens=tokens,
            width=width,
            blocks=blocks,
            num_requests=batch.block_table.shape[0],
            warmed_pages=WARMED_KEYS // problem.index_layout.page_size if batch.next_n else 0,
            least_keys=args.least_keys,
            most_keys=width if only_fitting else MOST_KEYS,
            **batch_arguments(batch),
        )
        return out

    return run
