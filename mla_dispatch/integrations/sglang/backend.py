"""SGLang's backend for DeepSeek-V3.2, GLM-5 and GLM-5.3-Flash, with its metadata and our kernels."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.attention.dsa.dsa_indexer_metadata import DSAIndexerMetadata
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool
from torch import Tensor

from mla_dispatch.errors import ConfigError
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.integrations.sglang.planning import Pools, batch_of_rows, with_rows
from mla_dispatch.spec import ModelSpec

KERNELS = "mla-dispatch"  # a name that SGLang builds no schedule for


class DispatchBackend(DeepseekSparseAttnBackend):
    def __init__(self, model_runner: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(model_runner, *arguments, **options)
        if not self.use_fused_topk or self._kv_shard_pool is not None:
            raise ConfigError(
                "the mla-dispatch plugin selects slots of this rank's own pool, so it cannot serve a sharded KV pool, "
                "nor hand a draft's selection from a prefill server to a decode server; drop that option"
            )
        self.dsa_prefill_impl = self.dsa_decode_impl = KERNELS
        config, pooled = model_runner.model_config.hf_text_config, self.dsa_index_kpool
        spec = ModelSpec(
            self.local_num_q_heads,
            config.index_n_heads,
            self.dsa_index_topk,
            model_runner.model_config.scaling,
            self.kv_lora_rank,
            self.qk_rope_head_dim,
            config.index_head_dim,
            index_ratio=pooled,
            index_groups="tail" if pooled > 1 else None,
            index_first=getattr(config, "index_init_tokens", 0),
            index_last=getattr(config, "index_local_tokens", 0),
        )
        self.pools = Pools(model_runner, spec, "fp8" if self.dsa_kv_cache_store_fp8 else "bf16", model_runner.page_size)
        self._prompt: tuple[Any, Batch] | None = None

    def get_indexer_metadata(self, layer_id: int, forward_batch: Any) -> "Selection":
        stock = super().get_indexer_metadata(layer_id, forward_batch)
        return Selection(**vars(stock), backend=self, mode=forward_batch.forward_mode)

    def batch(self, metadata: Any, mode: Any) -> Batch:
        if not mode.is_extend_without_speculative():
            return batch_of_rows(self._table(metadata), metadata.dsa_seqlens_expanded, mode)
        if self._prompt is None or self._prompt[0] is not metadata:  # once for all of a step's layers
            batch = Batch.ragged(self._table(metadata), metadata.cache_seqlens_int32, metadata.dsa_extend_seq_lens_list)
            self._prompt = metadata, batch
        return self._prompt[1]

    def forward_extend(self, *arguments: Any, **options: Any) -> Tensor:
        """Short prompts stay on SGLang's dense attention."""
        return (super().forward_extend if self.use_mha else self.forward_decode)(*arguments, **options)

    def forward_decode(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        q_rope: Tensor | None = None,
        k_rope: Tensor | None = None,
        topk_indices: Tensor | None = None,
        attn_sink: Tensor | None = None,
        **_: Any,  # what only SGLang's kernels for plain FP8 rows read
    ) -> Tensor:
        spec = self.pools.plan.spec
        if topk_indices is None or attn_sink is not None or not math.isclose(layer.scaling, spec.softmax_scale):
            raise ConfigError(f"layer {layer.layer_id} has a sink, no selection, or a scale other than its config's")
        if k is not None and save_kv_cache:
            self.kv_layers.layer(layer.layer_id).store_mla(layer, KVWriteLoc.for_layer(forward_batch, layer), k, k_rope)
        cache = self.pools.kv(self.kv_layers.read(layer.layer_id).key())
        first = q.reshape(-1, spec.num_heads, spec.head_dim if q_rope is None else spec.kv_lora_rank)
        query = first if q_rope is None else (first, q_rope.reshape(len(first), spec.num_heads, spec.rope_dim))
        slots = getattr(topk_indices, "whole_rows", topk_indices)
        return self.pools.plan.attend(cache, query, with_rows(slots, len(first)))

    def _build_topk_v2_plan(self, seqlens_expanded: Tensor) -> None:
        return None

    def _build_kpool_paged_mqa_schedule_metadata(self) -> bool:
        return False

    def _table(self, metadata: Any) -> Tensor:
        """SGLang lists pages of 64 tokens. With pooled keys, several in a row make one page of the indexer."""
        if metadata.pooled_real_page_table is not None:
            return metadata.pooled_real_page_table
        pooled = self.dsa_index_kpool
        return metadata.real_page_table if pooled == 1 else metadata.real_page_table[:, ::pooled] // pooled


@dataclass(frozen=True, kw_only=True)
class Selection(DSAIndexerMetadata):
    """What SGLang's indexers are handed for one layer of a step."""

    backend: DispatchBackend
    mode: Any

    def select(self, index: Tensor, q: Tensor, weights: Tensor, out: Tensor | None) -> Tensor:
        pools, batch = self.backend.pools, self.backend.batch(self.attn_metadata, self.mode)
        tokens = batch.num_tokens
        target = None if out is None else out[:tokens]
        slots = pools.plan.select(pools.index(index), q[:tokens], weights[:tokens].flatten(1), batch, out=target)
        return with_rows(self._as_wide_as_sglangs(slots), len(q)) if out is None else out

    def topk_transform(self, logits: Tensor, topk: int) -> Tensor:
        """The indexer calls this by itself, on zeros, for contexts so short that every token is picked."""
        batch = self.backend.batch(self.attn_metadata, self.mode)
        return self._as_wide_as_sglangs(self.backend.pools.plan.top_k(logits, batch))

    def _as_wide_as_sglangs(self, slots: Tensor) -> Tensor:
        narrow: Any = slots[:, : self.backend.dsa_index_topk + self.backend.dsa_index_kpool - 1]
        narrow.whole_rows = slots  # which spares attention a copy, if SGLang hands this very tensor on
        return narrow


def select(
    indexer: Any,
    forward_batch: Any,
    layer_id: int,
    q_fp8: Tensor,
    weights: Tensor,
    metadata: Selection,
    topk_result: Tensor | None = None,
    **_: Any,  # what only SGLang's own kernels read
) -> Tensor:
    """Stands for each method by which an indexer scores and picks."""
    index = indexer._get_index_k_read_buffer(get_token_to_kv_pool(), layer_id)
    return metadata.select(index, q_fp8, weights, topk_result)


def select_every_token(indexer: Any, metadata: Selection, device: torch.device) -> Tensor:
    groups = indexer.index_topk // indexer.index_kpool
    scores = torch.zeros((len(metadata.get_seqlens_expanded()), groups), dtype=torch.float32, device=device)
    return metadata.topk_transform(scores, groups)
