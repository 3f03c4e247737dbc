"""Our CUDA C++ indexer, for SM90."""

import functools

import torch
from torch import Tensor

from mla_dispatch.backends.interface import Binding, Scores
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.kernels.cuda import score_tiles
from mla_dispatch.kernels.cuda.launch import Kernel, load

ARGUMENTS = "8P5q5i"  # the fields of `Arguments` in scores.cu


def scores(binding: Binding) -> Scores:
    assert binding.gpu is not None
    problem, device, sm_count = binding.problem, binding.device, binding.gpu.sm_count

    @functools.cache
    def kernel_for(next_n: int, dtype: torch.dtype) -> tuple[Kernel, int, int]:
        program = score_tiles.score_program(problem, next_n, dtype == torch.bfloat16)
        return load(program, ARGUMENTS, device.index), score_tiles.tokens_per_unit(next_n), program.threads

    def run(index: Tensor, q: Tensor, weights: Tensor, batch: Batch, out: Tensor | None) -> Tensor:
        table, token_map, tokens = batch.block_table, batch.token_map, batch.num_tokens
        width = table.shape[1] * problem.page_size
        if out is None:
            out = torch.empty(tokens, width, dtype=torch.float32, device=device)
        kernel, tokens_per_unit, span = kernel_for(batch.next_n, q.dtype)
        units = tokens // tokens_per_unit
        blocks = min(sm_count, units * -(-width // score_tiles.TILE_KEYS))  # for each span of units
        requests = 0 if token_map is None else token_map.data_ptr()
        kernel(
            blocks * -(-units // span),
            1,
            index.data_ptr(),
            q.data_ptr(),
            weights.data_ptr(),
            out.data_ptr(),
            table.data_ptr(),
            batch.seq_lens.data_ptr(),
            requests,
            0 if token_map is None else requests + 4 * token_map.stride(0),
            index.stride(0),
            out.stride(0),
            *table.stride(),
            batch.seq_lens.stride(0),
            index.shape[0],
            tokens,
            batch.next_n,
            width,
            blocks,
        )
        return out

    return run
