"""One vLLM layer's write, select and attend, on vLLM's own tensors.

vLLM keeps token positions in `topk_indices_buffer`; we keep cache slots there. They mean the same in every layer
and pipeline stage, since one block table serves them all.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.v1.attention.backend import MLAAttentionImpl

from mla_dispatch.errors import CaptureError, ConfigError
from mla_dispatch.inputs.cache import Cache
from mla_dispatch.integrations.vllm.planning import cache_scales, plan_for
from mla_dispatch.spec import ModelSpec

# Other models' indexers pool or compress their keys, or call vLLM's kernels by ways that we do not replace.
KNOWN_INDEXERS = ("vllm.models.deepseek_v32.attention", "vllm.model_executor.models.deepseek_v2")


class DispatchAttention(MLAAttentionImpl):
    is_sparse = True
    supports_dense_mha_prefill = False
    supports_pcp = False

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        qk_rope_head_dim: int,
        indexer: Any,
        topk_indices_buffer: Tensor,
        **unused: Any,
    ) -> None:
        config = get_current_vllm_config()
        model = config.model_config.hf_text_config
        if indexer is not None and type(indexer).__module__ not in KNOWN_INDEXERS:
            raise ConfigError(
                f"the mla-dispatch plugin serves the indexer of DeepSeek-V3.2 and GLM-5, and this model has "
                f"{type(indexer).__name__}; drop --attention-backend CUSTOM"
            )
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.kv_cache_dtype = kv_cache_dtype
        spec = ModelSpec(
            num_heads=num_heads,
            index_heads=model.index_n_heads,
            topk=model.index_topk,
            softmax_scale=scale,
            kv_lora_rank=kv_lora_rank,
            rope_dim=qk_rope_head_dim,
            index_dim=model.index_head_dim,
        )
        self.plan = plan_for(config, spec, kv_cache_dtype, topk_indices_buffer.device)
        self._scales = cache_scales(config)
        self._indexer = indexer
        self._shared_slots = topk_indices_buffer
        # vLLM resets the attribute of this name when it frees the caches, as it does after profiling.
        self._kv_view_cache: dict[str, tuple[Tensor, Cache]] | None = None
        if indexer is not None:
            indexer.indexer_op.k_cache.dispatch_attention = self

    def select(self, cache_name: str, q: Tensor, key: Tensor | None, weights: Tensor, slots: Tensor) -> None:
        """Stores the new indexer keys, unless vLLM already has, and puts each token's choice in `slots`."""
        if not get_forward_context().attn_metadata:
            self._show_peak_memory(len(q))
            return
        step, _, index, _ = get_attention_context(cache_name)
        if step.batch.kind == "ragged" and q.is_cuda and torch.cuda.is_current_stream_capturing():
            raise CaptureError("a graph cannot replay uneven query lengths; use cudagraph_mode FULL_DECODE_ONLY")
        cache, tokens = self._wrapped("index", index), step.batch.num_tokens
        if key is not None:
            self.plan.write(cache, None, None, key[:tokens], step.slot_mapping[:tokens])
        self.plan.select(cache, q[:tokens], weights[:tokens], step.batch, out=slots[:tokens])
        slots[tokens : step.num_actual_tokens].fill_(-1)

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel():
            tokens = min(len(slot_mapping), len(kv_c_normed))  # either may be padded
            cache = self._wrapped("kv", kv_cache)
            self.plan.write(cache, kv_c_normed[:tokens], k_pe[:tokens].flatten(1), None, slot_mapping[:tokens])

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        slots = self._shared_slots
        if self._indexer is not None:
            slots = self._indexer.topk_indices_buffer  # vLLM points a draft model's at the target's, after loading
            _require_one_block_table(attn_metadata, get_attention_context(self._indexer.k_cache.prefix)[0])
        if isinstance(q, tuple):
            q = torch.cat(q, dim=-1)
        return self.plan.attend(self._wrapped("kv", kv_c_and_k_pe_cache), q, slots[: len(q)]), None

    def record_logical_topk_ready(self) -> None:
        """vLLM's cue to turn positions into slots on a side stream. `select` has written slots already."""

    def _wrapped(self, part: str, tensor: Tensor) -> Cache:
        if self._kv_view_cache is None:
            self._kv_view_cache = {}
        known = self._kv_view_cache.get(part)
        if known is None or known[0] is not tensor:
            kv, index = (tensor, None) if part == "kv" else (None, tensor)
            known = self._kv_view_cache[part] = tensor, self.plan.wrap_cache(kv, index, scales=self._scales)
        return known[1]

    def _show_peak_memory(self, tokens: int) -> None:
        """vLLM sizes its caches from a run that skips attention, which needs a joined query and an output."""
        spec = self.plan.spec
        shape = (tokens, spec.num_heads, spec.head_dim + spec.kv_lora_rank)
        torch.empty(shape, dtype=torch.bfloat16, device=self.plan.device)


def _require_one_block_table(attention_step: Any, indexer_step: Any) -> None:
    if attention_step.batch.block_table.data_ptr() != indexer_step.batch.block_table.data_ptr():
        raise ConfigError(
            "vLLM put the MLA and indexer caches in different cache groups, and the mla-dispatch plugin needs "
            "them to share page numbers; drop --attention-backend CUSTOM"
        )
