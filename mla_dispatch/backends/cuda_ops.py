"""Our CUDA C++ kernels. Each op is one launch, and needs no workspace."""

import functools
import math

import torch
from torch import Tensor

from mla_dispatch.backends.cuda_scores import scores as scores
from mla_dispatch.backends.interface import Attend, Binding, TopK
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.kernels.cuda import tiles
from mla_dispatch.kernels.cuda.launch import load

# The fields of `Arguments` in attention.cuh and in top_k.cu.
ATTEND_ARGUMENTS = "5PqI3if"
TOP_K_ARGUMENTS = "6P4q3i"


def attend(binding: Binding) -> Attend:
    assert binding.gpu is not None
    return _attend_with(binding, tiles.attend_tiling(binding.problem, binding.gpu.shared_memory))


def attend_slim(binding: Binding) -> Attend:
    return _attend_with(binding, tiles.attend_slim_tiling(binding.problem))


def attend_wide(binding: Binding) -> Attend:
    return _attend_with(binding, tiles.attend_wide_tiling(binding.problem))


def _attend_with(binding: Binding, tiling: tiles.Tiling) -> Attend:
    problem, device = binding.problem, binding.device
    spec, page_size, element_bytes = problem.spec, problem.page_size, problem.kv_layout.element_bytes
    kernel = load(tiling.program, ATTEND_ARGUMENTS, device.index)
    groups, scale_log2 = -(-spec.num_heads // tiling.heads), spec.softmax_scale / math.log(2)

    @functools.cache
    def splits_for(tokens: int) -> int:
        return tiles.cluster_size(tokens * groups, -(-spec.topk // tiling.keys), kernel.resident_clusters)

    def run(kv: Tensor, q: Tensor, slots: Tensor, out: Tensor | None, want_lse: bool) -> tuple[Tensor, Tensor | None]:
        tokens = q.shape[0]
        if out is None:
            out = torch.empty(tokens, spec.num_heads, spec.kv_lora_rank, dtype=torch.bfloat16, device=device)
        lse = torch.empty(tokens, spec.num_heads, dtype=torch.float32, device=device) if want_lse else None
        splits = splits_for(tokens)
        kernel(
            tokens * groups,
            splits,
            kv.data_ptr(),
            q.data_ptr(),
            slots.data_ptr(),
            out.data_ptr(),
            0 if lse is None else lse.data_ptr(),
            kv.stride(0) * element_bytes,
            kv.shape[0] * page_size,
            spec.num_heads,
            spec.topk,
            splits,
            scale_log2,
        )
        return out, lse

    return run


def top_k(binding: Binding) -> TopK:
    assert binding.gpu is not None
    page_size = binding.problem.page_size
    kernel = load(tiles.top_k_program(binding.problem), TOP_K_ARGUMENTS, binding.device.index)
    # The kernel is bound by its instructions, so splitting a row helps only while it reaches idle SMs.
    resident = tiles.one_block_per_sm(kernel.resident_clusters, binding.gpu.sm_count)

    @functools.lru_cache(maxsize=4096)
    def blocks_for(tokens: int, stretches: int) -> int:
        return tiles.cluster_size(tokens, stretches, resident)

    def run(scores: Tensor, batch: Batch, out: Tensor) -> None:
        table, token_map = batch.block_table, batch.token_map
        width = min(scores.shape[1], table.shape[1] * page_size)
        blocks = blocks_for(batch.num_tokens, width // tiles.TOP_K_LEAST_STRETCH)
        requests = later = 0
        if token_map is not None:
            requests = token_map.data_ptr()
            later = requests + 4 * token_map.stride(0)
        kernel(
            batch.num_tokens,
            blocks,
            scores.data_ptr(),
            table.data_ptr(),
            batch.seq_lens.data_ptr(),
            requests,
            later,
            out.data_ptr(),
            scores.stride(0),
            *table.stride(),
            batch.seq_lens.stride(0),
            batch.next_n,
            width,
            blocks,
        )

    return run
