"""Turns vLLM's description of a step into a Batch, for the attention layers and the indexer alike."""

from dataclasses import dataclass

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadata,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.kv_cache_interface import KVCacheSpec

from mla_dispatch.errors import ConfigError, InputError
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.integrations.vllm.attention import DispatchAttention
from mla_dispatch.integrations.vllm.planning import PAGE_SIZE


@dataclass
class Step(AttentionMetadata):
    batch: Batch
    slot_mapping: Tensor
    num_actual_tokens: int  # padding included, so there may be more than the batch has
    num_decodes: int
    num_decode_tokens: int

    # vLLM's layer sends "decode" tokens to forward_mqa. That is our only path, so none counts as prefill.
    num_prefills = 0
    prefill = None
    shardq = None


class StepBuilder(AttentionMetadataBuilder[Step]):
    def __init__(
        self, kv_cache_spec: KVCacheSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        if (block_size := vllm_config.cache_config.block_size) != PAGE_SIZE:
            raise ConfigError(f"the mla-dispatch plugin needs --block-size {PAGE_SIZE}, got {block_size}")
        self._max_next_n = max_decode_query_len(vllm_config)
        self._max_context = vllm_config.model_config.max_model_len

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec) -> AttentionCGSupport:
        layers = vllm_config.compilation_config.static_forward_context.values()
        plans = [layer.impl.plan for layer in layers if isinstance(getattr(layer, "impl", None), DispatchAttention)]
        capturable = plans and all(plan.cudagraph for plan in plans)
        return AttentionCGSupport.UNIFORM_BATCH if capturable else AttentionCGSupport.NEVER

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Step:
        common = common_attn_metadata
        if common.causal is not True:
            raise InputError("the mla-dispatch plugin serves causal attention only")
        requests, tokens = common.num_reqs, common.num_actual_tokens
        query_lens = common.query_start_loc_cpu[: requests + 1].diff().tolist()
        table, seq_lens = common.block_table_tensor[:requests], common.seq_lens[:requests]
        next_n = _uniform_length(query_lens)
        if 0 < next_n <= self._max_next_n and requests * next_n <= tokens:
            # Views of the runner's own buffers, at full width: a captured graph reads each later step from them.
            batch = Batch.decode(_first_pages(table, self._max_context), seq_lens, next_n)
        else:
            batch = Batch.ragged(_first_pages(table, min(common.max_seq_len, self._max_context)), seq_lens, query_lens)
        return Step(batch, common.slot_mapping, tokens, requests, tokens)


def _uniform_length(query_lens: list[int]) -> int:
    """The length that all requests share, padding at the end aside; 0 if they differ."""
    real = query_lens[: len(query_lens) - query_lens.count(0)]
    return real[0] if len(set(real)) == 1 else 0


def _first_pages(table: Tensor, positions: int) -> Tensor:
    return table[:, : -(-positions // PAGE_SIZE)]
