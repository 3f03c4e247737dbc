"""The host's side of attention.cuh: one launch, and a second where rows are split to fill the GPU."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.facts import BF16, FP8_DS_MLA
from mla_dispatch.kernels.cuda.build import Program
from mla_dispatch.kernels.cuda.launch import Kernel, load
from mla_dispatch.kernels.cuda.portable import merge
from mla_dispatch.kernels.variant import example
from mla_dispatch.ops.attend import Attend, AttendArgs
from mla_dispatch.ops.binding import Binding
from mla_dispatch.problem import Problem

ARGUMENTS = """
    kv:pointer q:pointer slots:pointer out:pointer lse:pointer page_stride:i64 num_slots:u32
    heads:i32 topk:i32 splits:i32 shares:i32 scale_log2:f32
"""
ROW_READERS = {FP8_DS_MLA: {"FP8": True}, BF16: {"FP8": False}}

ROOMY_SHARED_MEMORY = 227 * 1024  # SM90, SM100 and SM103. SM120 and SM121 have 99 KiB.
# Tiling.lone_pace where a token is one group of heads. With several groups, arithmetic bounds a block, and it is 1.
MEMORY_BOUND_PACE = 0.65
# Costs, as the number of keys that take a block as long.
SHARE_KEYS = 64
MERGE_KEYS = 32
MERGE_KEYS_PER_HEAD = 3


class Tiling(NamedTuple):
    """An attention kernel, with the heads of one block and the keys of one tile that its source fixes."""

    program: Program
    heads: int
    keys: int
    lone_pace: float = 1  # a block's time with the GPU's bandwidth to itself, over its time on a full GPU
    persistent: bool = False  # whether a block takes one share after another
    most_groups: float = math.inf  # for a larger batch, the next tiling is taken

    def groups(self, tokens: int, heads: int) -> int:
        return tokens * ceil_div(heads, self.heads)


def cache_defines(problem: Problem, **more: int) -> tuple[tuple[str, int], ...]:
    layout = problem.kv_layout
    row = {"ROPE": layout.rope_dim > 0, "ROW_BYTES": problem.row_bytes, "ROPE_OFFSET": layout.rope_offset}
    return tuple({**ROW_READERS[layout.name], **row, "PAGE_SIZE": problem.page_size, **more}.items())


def padded_tile_bytes(problem: Problem, keys: int) -> int:
    return keys * (problem.kv_layout.row_bytes | 16)


def example_caches() -> list[Problem]:
    return [example(cache_format, 32, rope_dim=rope_dim) for cache_format in ROW_READERS for rope_dim in (64, 0)]


def count_splits(tokens: int, heads: int, topk: int, tiling: Tiling, resident: int) -> int:
    """The count with which `resident` blocks at a time finish soonest."""
    groups, tiles = tiling.groups(tokens, heads), ceil_div(topk, tiling.keys)
    merge_keys = MERGE_KEYS + MERGE_KEYS_PER_HEAD * min(heads, tiling.heads)

    def cost(splits: int) -> float:
        waves, keys = groups * splits / resident, ceil_div(tiles, splits) * tiling.keys
        last_wave = max(waves % 1, tiling.lone_pace) if waves % 1 else 0
        merging = merge_keys * max(1, waves) if splits > 1 else 0
        return (int(waves) + last_wave) * keys + math.ceil(waves) * SHARE_KEYS + merging

    return min(range(1, min(tiles, merge.MOST_SPLITS) + 1), key=cost)


def bind_tilings(binding: Binding, *tilings: Tiling) -> Attend:
    problem, device = binding.problem, binding.device
    spec, page_size, element_bytes = problem.spec, problem.page_size, problem.kv_layout.dtype.itemsize
    heads, scale_log2 = spec.num_heads, spec.softmax_scale / math.log(2)
    kernels = {tiling: load(tiling.program, binding) for tiling in tilings}
    merge_parts = merge.merger(binding)

    @functools.cache
    def launch_for(tokens: int) -> tuple[Kernel, int, int, int]:
        tiling = next(tiling for tiling in tilings if tiling.groups(tokens, heads) <= tiling.most_groups)
        resident = kernels[tiling].resident_clusters[1]
        splits = count_splits(tokens, heads, spec.topk, tiling, resident)
        shares = tiling.groups(tokens, heads) * splits
        return kernels[tiling], min(shares, resident) if tiling.persistent else shares, shares, splits

    def run(args: AttendArgs) -> tuple[Tensor, Tensor | None]:
        kv, out, tokens = args.kv, args.out, args.q.shape[0]
        kernel, blocks, shares, splits = launch_for(tokens)
        if out is None:
            out = torch.empty(tokens, heads, spec.kv_lora_rank, dtype=torch.bfloat16, device=device)
        lse = torch.empty(tokens, heads, dtype=torch.float32, device=device) if args.want_lse else None
        targets = results = out.data_ptr(), 0 if lse is None else lse.data_ptr()
        if splits > 1:
            count = tokens * heads * splits
            parts = torch.empty(count * merge.PART_BYTES, dtype=torch.uint8, device=device)
            targets = parts.data_ptr(), parts.data_ptr() + count * merge.VALUE_BYTES
        kernel(
            blocks,
            kv=kv.data_ptr(),
            q=args.q.data_ptr(),
            slots=args.slots.data_ptr(),
            out=targets[0],
            lse=targets[1],
            page_stride=kv.stride(0) * element_bytes,
            num_slots=kv.shape[0] * page_size,
            heads=heads,
            topk=spec.topk,
            splits=splits,
            shares=shares,
            scale_log2=scale_log2,
        )
        if splits > 1:
            merge_parts(tokens * heads, splits, parts=targets[0], summaries=targets[1], out=results[0], lse=results[1])
        return out, lse

    return run
