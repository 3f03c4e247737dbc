"""Our CUDA C++ attention: one launch, and a second where rows are split to fill the GPU."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from mla_dispatch.backends.interface import Attend, Binding
from mla_dispatch.kernels.cuda import splits as splitting
from mla_dispatch.kernels.cuda import tiles
from mla_dispatch.kernels.cuda.launch import Kernel, load

# The fields of `Arguments` in attention.cuh and in merge.cu.
ATTEND_ARGUMENTS = "5PqI4if"
MERGE_ARGUMENTS = "4P3i"


class _Launches(NamedTuple):
    """For one token count."""

    kernel: Kernel
    blocks: int
    shares: int
    splits: int
    merge: Kernel
    merge_blocks: int
    lanes: int


def attend(binding: Binding) -> Attend:
    assert binding.gpu is not None
    return _attend_with(binding, tiles.attend_tiling(binding.problem, binding.gpu.shared_memory))


def attend_slim(binding: Binding) -> Attend:
    return _attend_with(binding, *tiles.attend_slim_tilings(binding.problem))


def attend_wide(binding: Binding) -> Attend:
    return _attend_with(binding, tiles.attend_wide_tiling(binding.problem))


def _attend_with(binding: Binding, *tilings: tiles.Tiling) -> Attend:
    assert binding.gpu is not None
    problem, device, sm_count = binding.problem, binding.device, binding.gpu.sm_count
    spec, page_size, element_bytes = problem.spec, problem.page_size, problem.kv_layout.element_bytes
    heads, scale_log2 = spec.num_heads, spec.softmax_scale / math.log(2)
    kernels = {tiling: load(tiling.program, ATTEND_ARGUMENTS, device.index) for tiling in tilings}
    merges = {program: load(program, MERGE_ARGUMENTS, device.index) for program in splitting.MERGES}

    @functools.cache
    def launches_for(tokens: int) -> _Launches:
        tiling = next(tiling for tiling in tilings if tiling.groups(tokens, heads) <= tiling.most_groups)
        resident = kernels[tiling].resident_clusters[1]
        splits = splitting.count_splits(tokens, heads, spec.topk, tiling, resident)
        shares = tiling.groups(tokens, heads) * splits
        blocks = min(shares, resident) if tiling.persistent else shares
        merge = splitting.plan_merge(tokens * heads, splits, sm_count)
        return _Launches(kernels[tiling], blocks, shares, splits, merges[merge.program], merge.blocks, merge.lanes)

    def run(kv: Tensor, q: Tensor, slots: Tensor, out: Tensor | None, want_lse: bool) -> tuple[Tensor, Tensor | None]:
        tokens = q.shape[0]
        kernel, blocks, shares, splits, merge, merge_blocks, lanes = launches_for(tokens)
        if out is None:
            out = torch.empty(tokens, heads, spec.kv_lora_rank, dtype=torch.bfloat16, device=device)
        lse = torch.empty(tokens, heads, dtype=torch.float32, device=device) if want_lse else None
        targets = results = out.data_ptr(), 0 if lse is None else lse.data_ptr()
        if splits > 1:
            count = tokens * heads * splits
            parts = torch.empty(count * splitting.PART_BYTES, dtype=torch.uint8, device=device)
            targets = parts.data_ptr(), parts.data_ptr() + count * splitting.VALUE_BYTES
        kernel(
            blocks,
            1,
            kv.data_ptr(),
            q.data_ptr(),
            slots.data_ptr(),
            *targets,
            kv.stride(0) * element_bytes,
            kv.shape[0] * page_size,
            heads,
            spec.topk,
            splits,
            shares,
            scale_log2,
        )
        if splits > 1:
            merge(merge_blocks, 1, *targets, *results, tokens * heads, splits, lanes)
        return out, lse

    return run
