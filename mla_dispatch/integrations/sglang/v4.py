"""What takes the place of attention and selection in SGLang's backend for DeepSeek-V4. Its compressors stay."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from sglang.srt.layers.attention import deepseek_v4_backend
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from mla_dispatch.arithmetic import ceil_div, round_up
from mla_dispatch.errors import ConfigError
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.inputs.cache import Cache
from mla_dispatch.integrations.sglang.planning import Pools, batch_of_rows, with_rows
from mla_dispatch.spec import ModelSpec

SELECTING_RATIO = 4
ROW_BYTES = 584
LIST_ALIGNMENT = deepseek_v4_backend.PAGE_INDEX_ALIGNED_SIZE


def initialize(stock: Callable[..., None], backend: Any, model_runner: Any, *arguments: Any, **options: Any) -> None:
    with mock.patch.object(deepseek_v4_backend, "is_cuda", return_value=False):  # it guards only FlashMLA's import
        stock(backend, model_runner, *arguments, **options)
    if backend.trtllm_attn or backend.mega_attn or backend.token_to_kv_pool.get_swa_key_bytes_per_token() != ROW_BYTES:
        raise ConfigError(
            f"the mla-dispatch plugin reads V4's {ROW_BYTES}-byte rows; pass --dsv4-attn-backend flashmla"
        )
    model = model_runner.model_config
    heads = model.num_attention_heads // get_parallel().attn_tp_size
    for layer in model_runner.model.modules():
        if hasattr(layer, "_kernel_num_heads"):  # which would pad the query to FlashMLA's 64 heads
            layer._kernel_num_heads = lambda tokens: heads
    window_only = ModelSpec(
        heads, 0, 0, backend.softmax_scale, 448, 64, value_dim=512, sinks=True, window=deepseek_v4_backend.SWA_WINDOW
    )
    backend.pools, backend.prompt_batch, first = {}, None, None
    for ratio in sorted({0, *backend.present_ratios}):
        spec = window_only
        if ratio == SELECTING_RATIO:
            index_heads = model.hf_text_config.index_n_heads
            spec = replace(spec, index_heads=index_heads, topk=backend.index_topk, index_ratio=ratio)
        elif ratio:  # every entry is listed, in whole pages
            entries = ceil_div(backend.max_kv_len, backend.page_size) * backend.page_size // ratio
            spec = replace(spec, topk=round_up(entries, LIST_ALIGNMENT), index_ratio=ratio)
        backend.pools[ratio] = Pools(model_runner, spec, "fp8", backend.page_size // (ratio or 1), first)
        first = first or backend.pools[ratio].plan


def attend(
    backend: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: Any,
    forward_batch: Any,
    compress_ratio: int,
    save_kv_cache: bool = True,
    attn_sink: Tensor | None = None,
    **_: Any,  # what only SGLang's fused kernels read
) -> Tensor:
    if backend.mtp_enabled and forward_batch.forward_mode.is_idle():  # SGLang builds no metadata for such a step
        return q.new_empty(q.shape)
    if save_kv_cache:
        backend.store_cache(layer.layer_id, k, forward_batch)
    pools, pool, lists = backend.pools[compress_ratio], backend.token_to_kv_pool, backend.forward_metadata.core_metadata
    near = _pages(pools, pool.get_swa_key_buffer_radix(layer.layer_id), pool.get_swa_key_page_size())
    far, slots = near, None
    if compress_ratio:
        far = _pages(pools, pool.get_extra_key_buffer(layer.layer_id), pool.get_extra_key_page_size(layer.layer_id))
        slots = with_rows(lists.sparse_page_indices(compress_ratio), len(q))
    return pools.plan.attend(far, q, slots, sink=attn_sink, window=(near, with_rows(lists.swa_page_indices, len(q))))


def select(
    backend: Any,
    x: Tensor,
    q_lora: Tensor,
    c4_indexer: Any,
    forward_batch: Any,
    alt_streams: Any = None,
    enable_multi_stream: bool = False,
    q_lora_ready: Any = None,
    skip_compressor: bool = False,
    q_lora_quant: Any = None,
) -> None:
    if forward_batch.forward_mode.is_idle():
        return
    lists, pools = backend.forward_metadata.core_metadata, backend.pools[SELECTING_RATIO]
    rows = min(len(x), len(q_lora), len(lists.positions))
    given = (x[:rows], q_lora[:rows], c4_indexer, lists.positions[:rows], forward_batch)
    if enable_multi_stream:
        q, weights = backend._forward_prepare_multi_stream(*given, alt_streams, q_lora_ready)
    else:
        quantized = q_lora_quant if rows == len(q_lora) else None
        q, weights = backend._forward_prepare_normal(*given, skip_compressor, quantized)
    batch = _batch(backend, forward_batch, rows)
    index = pools.index(backend.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=c4_indexer.layer_id))
    tokens = slice(batch.num_tokens)
    pools.plan.select(index, q[tokens], weights[tokens].flatten(1), batch, out=lists.c4_sparse_page_indices[tokens])


def leave_out_schedules(metadata: Any) -> None:
    metadata.deep_gemm_metadata, metadata.topk_metadata = None, torch.empty(0)


def _pages(pools: Pools, buffer: Tensor, page_size: int) -> Cache:
    return pools.kv(buffer[:, : page_size * ROW_BYTES].unflatten(1, (page_size, ROW_BYTES)))


def _batch(backend: Any, forward_batch: Any, rows: int) -> Batch:
    """SGLang has a table row for each token. A prompt's tokens share one, unless a graph will replay other prompts."""
    metadata, mode, counts = backend.forward_metadata, forward_batch.forward_mode, forward_batch.extend_seq_lens_cpu
    table, lengths = metadata.core_metadata.page_table, metadata.core_metadata.seq_lens_casual[:rows]
    if (
        not mode.is_extend_without_speculative()
        or metadata.indexer_metadata.use_prefill_cuda_graph
        or sum(counts) > rows
    ):
        return batch_of_rows(table, lengths, mode)
    if backend.prompt_batch is None or backend.prompt_batch[0] is not metadata:  # once for all of a step's layers
        last = forward_batch.extend_seq_lens.cumsum(0) - 1
        backend.prompt_batch = metadata, Batch.ragged(table[last], lengths[last], counts)
    return backend.prompt_batch[1]
