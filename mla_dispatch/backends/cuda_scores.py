"""Our CUDA C++ indexer, for SM90."""

import functools

import torch
from torch import Tensor

from mla_dispatch.backends.interface import Binding, Scores
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.kernels.cuda import score_tiles
from mla_dispatch.kernels.cuda.launch import Kernel, load

ARGUMENTS = "8P5q5i"  # the fields of `Arguments` in scores.cu


def token_map_rows(batch: Batch) -> tuple[int, int]:
    """The addresses of each token's request and of how many tokens follow it. Both are null in a decode batch."""
    token_map = batch.token_map
    if token_map is None:
        return 0, 0
    return token_map.data_ptr(), token_map.data_ptr() + 4 * token_map.stride(0)


def scores(binding: Binding) -> Scores:
    assert binding.gpu is not None
    problem, device, sm_count = binding.problem, binding.device, binding.gpu.sm_count

    @functools.cache
    def kernels_for(next_n: int, dtype: torch.dtype) -> list[tuple[Kernel, int, int]]:
        """All of them at once, so that no later batch size meets a compile."""
        kernels = []
        for group in score_tiles.group_sizes(next_n):
            program = score_tiles.score_program(problem, group, dtype == torch.bfloat16)
            kernels.append((load(program, ARGUMENTS, device.index), group or 1, program.threads))
        return kernels

    @functools.lru_cache(maxsize=4096)
    def launch_for(tokens: int, width: int, next_n: int, dtype: torch.dtype) -> tuple[Kernel, int, int]:
        """The kernel, its blocks in all, and those for each span of units."""
        kernels, tiles = kernels_for(next_n, dtype), -(-width // score_tiles.TILE_KEYS)
        light = (found for found in kernels if score_tiles.is_light(tokens // found[1] * tiles, sm_count))
        kernel, tokens_per_unit, span = next(light, kernels[-1])
        units = tokens // tokens_per_unit
        blocks = min(sm_count, -(-units * tiles // score_tiles.LEAST_BLOCK_TILES))
        return kernel, blocks * -(-units // span), blocks

    def run(index: Tensor, q: Tensor, weights: Tensor, batch: Batch, out: Tensor | None) -> Tensor:
        table, tokens = batch.block_table, batch.num_tokens
        width = table.shape[1] * problem.page_size
        if out is None:
            out = torch.empty(tokens, width, dtype=torch.float32, device=device)
        kernel, grid, blocks = launch_for(tokens, width, batch.next_n, q.dtype)
        kernel(
            grid,
            1,
            index.data_ptr(),
            q.data_ptr(),
            weights.data_ptr(),
            out.data_ptr(),
            table.data_ptr(),
            batch.seq_lens.data_ptr(),
            *token_map_rows(batch),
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
