"""Our Triton kernels. They hold no workspace: the few temporaries come from torch's allocator."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mla_dispatch.backends.interface import Attend, Binding, Scores, TopK, Write
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.kernels.triton import tiles
from mla_dispatch.kernels.triton.launch import Launch, load
from mla_dispatch.kernels.triton.scores import SPAN
from mla_dispatch.kernels.triton.top_k import BINS, DIGITS


def _hardware(binding: Binding) -> tiles.Hardware:
    gpu = binding.gpu
    return tiles.INTERPRETER if gpu is None else tiles.Hardware(gpu.sm, gpu.sm_count, gpu.shared_memory)


def _rows(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    return tensor, 0 if tensor is None else tensor.stride(0)


def _pages(cache: Tensor | None) -> tuple[Tensor | None, int, int]:
    """A cache, the bytes from one page to the next, and its slots."""
    if cache is None:
        return None, 0, 0
    shape = cache.shape
    return cache, cache.stride(0) * cache.element_size() if shape[0] > 1 else 0, shape[0] * shape[1]


def _batch_arguments(batch: Batch, width: int) -> tuple[Any, ...]:
    table, lengths = batch.block_table, batch.seq_lens
    return table, *table.stride(), lengths, lengths.stride(0), *_rows(batch.token_map), batch.next_n, width


def write(binding: Binding) -> Write:
    launch, page_size = load(tiles.write_program(binding.problem), binding.device), binding.problem.page_size

    def run(
        kv: Tensor | None,
        index: Tensor | None,
        latent: Tensor | None,
        rope: Tensor | None,
        index_key: Tensor | None,
        slots: Tensor,
    ) -> None:
        inputs = *_rows(latent), *_rows(rope), *_rows(index_key)
        launch(slots.shape[0], 1, *_pages(kv), *_pages(index), *inputs, slots, slots.element_size() // 4, page_size)

    return run


def query_quantizer(binding: Binding) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """(q, fp32 weights) -> (e4m3 q, the weights with its scales folded in), in one launch."""
    launch = load(tiles.quantize_program(binding.problem), binding.device)

    def run(q: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        if q.dtype == torch.float8_e4m3fn:
            return q, weights
        codes, gains, rows = torch.empty_like(q, dtype=torch.float8_e4m3fn), torch.empty_like(weights), weights.numel()
        launch(-(-rows // tiles.QUANTIZE_ROWS), 1, q, weights, codes, gains, rows)
        return codes, gains

    return run


def scores(binding: Binding) -> Scores:
    problem, device, hardware = binding.problem, binding.device, _hardware(binding)
    page_size, span = problem.page_size, SPAN.value

    @functools.cache
    def kernel_for(next_n: int, dtype: torch.dtype) -> tuple[Launch, int, int]:
        program, tile = tiles.score_program(problem, hardware, next_n, dtype == torch.bfloat16)
        return load(program, device), tile.keys, tile.blocks_per_sm * hardware.sm_count

    def run(index: Tensor, q: Tensor, weights: Tensor, batch: Batch, out: Tensor | None) -> Tensor:
        tokens, width = batch.num_tokens, batch.block_table.shape[1] * page_size
        if out is None:
            out = torch.empty(tokens, width, dtype=torch.float32, device=device)
        launch, keys, resident = kernel_for(batch.next_n, q.dtype)
        grid = min(resident, tokens * -(-width // keys)), -(-tokens // span)
        cache = index, index.stride(0), index.shape[0]
        launch(*grid, *cache, q, weights, out, out.stride(0), tokens, *_batch_arguments(batch, width))
        return out

    return run


def top_k(binding: Binding) -> TopK:
    device, hardware = binding.device, _hardware(binding)
    topk, page_size = binding.problem.spec.topk, binding.problem.page_size
    launch, steps, chunk_counts = load(tiles.top_k_program(), device), DIGITS.value + 1, DIGITS.value * BINS.value

    def run(scores: Tensor, batch: Batch, out: Tensor) -> None:
        tokens, width = batch.num_tokens, min(scores.shape[1], batch.block_table.shape[1] * page_size)
        chunks = tiles.top_k_chunks(hardware, tokens, width)
        counts = torch.empty(tokens * chunks * chunk_counts, dtype=torch.int32, device=device)
        arguments = scores, scores.stride(0), counts, out, topk, page_size, *_batch_arguments(batch, width)
        at_once = steps if chunks == 1 else 1  # chunks see each other's counts only between launches
        for step in range(0, steps, at_once):
            launch(tokens, chunks, step, step + at_once, *arguments)

    return run


def attend(binding: Binding) -> Attend:
    device, hardware, spec = binding.device, _hardware(binding), binding.problem.spec
    heads, latent, scale_log2 = spec.num_heads, spec.kv_lora_rank, spec.softmax_scale / math.log(2)
    program, tile, block_heads = tiles.attend_program(binding.problem, hardware)
    launch, merge, groups = load(program, device), load(tiles.merge_program(), device), -(-heads // block_heads)

    def run(kv: Tensor, q: Tensor, slots: Tensor, out: Tensor | None, want_lse: bool) -> tuple[Tensor, Tensor | None]:
        tokens = q.shape[0]
        if out is None:
            out = torch.empty(tokens, heads, latent, dtype=torch.bfloat16, device=device)
        lse = torch.empty(tokens, heads, dtype=torch.float32, device=device) if want_lse else None
        splits = tiles.attend_splits(hardware, tile, tokens * groups, spec.topk)
        parts = None
        if splits > 1:
            parts = torch.empty(tokens * heads * splits * (latent + 1), dtype=torch.float32, device=device)
        results = out, lse, int(want_lse)
        launch(tokens * groups, splits, *_pages(kv), q, slots, *results, parts, heads, spec.topk, scale_log2)
        if splits > 1:
            merge(tokens * heads, latent // tiles.MERGE_DIMS, parts, *results, splits)
        return out, lse

    return run
