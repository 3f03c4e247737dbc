"""Our CUDA C++ kernels."""

import functools

from torch import Tensor

from mla_dispatch.backends.cuda_attend import attend as attend
from mla_dispatch.backends.cuda_attend import attend_slim as attend_slim
from mla_dispatch.backends.cuda_attend import attend_wide as attend_wide
from mla_dispatch.backends.cuda_scores import scores as scores
from mla_dispatch.backends.cuda_scores import token_map_rows
from mla_dispatch.backends.interface import Binding, TopK
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.kernels.cuda import tiles
from mla_dispatch.kernels.cuda.launch import load

TOP_K_ARGUMENTS = "6P4q3i"  # the fields of `Arguments` in top_k.cu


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
        table = batch.block_table
        width = min(scores.shape[1], table.shape[1] * page_size)
        blocks = blocks_for(batch.num_tokens, width // tiles.TOP_K_LEAST_STRETCH)
        kernel(
            batch.num_tokens,
            blocks,
            scores.data_ptr(),
            table.data_ptr(),
            batch.seq_lens.data_ptr(),
            *token_map_rows(batch),
            out.data_ptr(),
            scores.stride(0),
            *table.stride(),
            batch.seq_lens.stride(0),
            batch.next_n,
            width,
            blocks,
        )

    return run
