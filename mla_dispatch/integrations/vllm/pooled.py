"""GLM-5.3-Flash, whose indexer scores pools of tokens. vLLM's kernels still make the pooled keys.

vLLM grows this model's blocks until one holds a recurrent state. It cuts the indexer's into pages, under a table of
their own, and leaves the attention's whole. So picks go from one table to the other as positions.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.models.glm5next.nvidia.ops import kpool_compress
from vllm.models.glm5next.nvidia.sparse_indexer import SparseAttnIndexerKpool, _kpool_compress_insert
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata, MultipleOf
from vllm.v1.worker.workspace import current_workspace_manager

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.facts import FP8_DS_MLA
from mla_dispatch.integrations.vllm.attention import DispatchAttention
from mla_dispatch.integrations.vllm.backend import DispatchBackend
from mla_dispatch.integrations.vllm.indexer import choose_key_scales
from mla_dispatch.integrations.vllm.metadata import EntryBuilder, Step, StepBuilder
from mla_dispatch.integrations.vllm.options import FLASH, is_ours
from mla_dispatch.spec import ModelSpec

PAGE_SIZE = FLASH.block_size
LEAST_INDEX_HEADS = 32  # vLLM pads them


class PooledAttention(DispatchAttention):
    known_indexers = ("vllm.models.glm5next.common.attention",)
    page_sizes = (PAGE_SIZE, 2 * PAGE_SIZE)

    def __init__(self, **arguments: Any) -> None:
        # vLLM's dense path cannot gather rows that have room for a RoPE which the model lacks.
        self.supports_dense_mha_prefill = arguments["kv_cache_dtype"] != FP8_DS_MLA
        super().__init__(**arguments)

    def select_pools(self, op: Any, q: Tensor, weights: Tensor, *new_tokens: Tensor) -> None:
        if (index := self._index(op.k_cache.prefix, q)) is None:
            _reserve_for_linear_attention()
            return
        (step, cache), slots = index, op.topk_indices_buffer
        _write_pools(op, step, self.plan.spec.index_ratio, *new_tokens)
        attention = get_attention_context(op.k_cache.prefix.removesuffix("indexer.k_cache") + "attn")[0]
        for part, ours in zip(step.parts, attention.parts, strict=True):
            out = slots[part.rows]
            _, picks = self.plan.select(cache, part.of(q), part.of(weights), part.batch, out=out, return_positions=True)
            self.plan.slots_at(picks, ours.batch, out=out)
        self._clear_padding(step, slots)

    def _spec(self, model: Any) -> ModelSpec:
        return replace(
            super()._spec(model),
            index_heads=max(model.index_n_heads, LEAST_INDEX_HEADS),
            topk=self.topk_indices_buffer.shape[1],
            index_budget=model.index_topk,
            index_ratio=model.index_kpool,
            index_groups="tail",
        )

    def _check_tables(self, step: Step) -> None:
        """They may differ."""


class PagedBuilder(StepBuilder):
    """Numbers the attention's slots by the plan's pages, which leaves every slot's number as it was."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        block_size, self._positions_per_page = self._positions_per_page, PAGE_SIZE
        self._pages_in_block = torch.arange(block_size // PAGE_SIZE, dtype=torch.int32, device=self.device)
        requests, blocks = self.vllm_config.scheduler_config.max_num_seqs, ceil_div(self._max_context, block_size)
        self._pages = self._pages_in_block.new_zeros((requests, blocks, len(self._pages_in_block)))

    def _table(self, common: CommonAttentionMetadata) -> Tensor:
        blocks, pages = super()._table(common)[:, : self._pages.shape[1], None], self._pages[: common.num_reqs]
        return torch.add(self._pages_in_block, blocks, alpha=len(self._pages_in_block), out=pages).flatten(1)


class PoolBuilder(EntryBuilder):
    """Adds `decodes`: the tokens whose pools began in an earlier step, [requests, most tokens], padded with -1."""

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Step:
        step: Any = super().build(common_prefix_len, common_attn_metadata)
        step.decodes, step.first_prompt_token = None, step.num_actual_tokens
        if not step.parts[0].batch.next_n:
            starts = common_attn_metadata.query_start_loc_cpu[: common_attn_metadata.num_reqs + 1].numpy()
            counts = np.diff(starts)[: self._count_decodes(np.diff(starts).tolist()), None]
            offsets = np.arange(counts.max(initial=0))
            tokens = np.where(offsets < counts, starts[: len(counts), None] + offsets, -1)
            step.decodes = async_tensor_h2d(tokens, device=self.device)
            step.first_prompt_token = int(starts[len(counts)])
        return step


class PooledBackend(DispatchBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return PooledAttention

    @staticmethod
    def get_builder_cls() -> type:
        return PagedBuilder

    @classmethod
    def get_supported_kernel_block_sizes(cls, kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(PAGE_SIZE)]

    @classmethod
    def supports_block_size(cls, block_size: int | None) -> bool:
        return not (block_size or 0) % PAGE_SIZE


class PoolBackend(PooledBackend):
    @staticmethod
    def get_builder_cls() -> type:
        return PoolBuilder

    @classmethod
    def get_supported_kernel_block_sizes(cls, kv_cache_spec: Any = None) -> list[Any]:
        return [PAGE_SIZE]


@SparseAttnIndexerKpool.register_oot
class PooledIndexer(SparseAttnIndexerKpool):
    def __init__(self, k_cache: Any, *arguments: Any, **options: Any) -> None:
        config = get_current_vllm_config()
        self._ours = is_ours(config)
        choose_key_scales(config)
        if not self._ours:
            super().__init__(k_cache, *arguments, **options)
            return
        CustomOp.__init__(self)  # vLLM's constructor insists on DeepGEMM
        self.k_cache, self.tail_cache, self.topk_indices_buffer = k_cache, options["tail_cache"], arguments[-1]
        k_cache.get_attn_backend = lambda: PoolBackend

    def forward(self, hidden_states: Tensor, q: Tensor, key: Tensor, weights: Tensor, **pooling: Any) -> Tensor:
        if not self._ours:
            return super().forward(hidden_states, q, key, weights, **pooling)
        self._select(q, weights, key, pooling["gate_score"], pooling["compress_ape"], pooling["positions"])
        return self.topk_indices_buffer

    @eager_break_during_capture
    def _select(self, *tensors: Tensor) -> None:
        self.k_cache.dispatch_attention.select_pools(self, *tensors)


def _reserve_for_linear_attention() -> None:
    """Its prefill needs room in vLLM's workspace, where only the stock indexer would have reserved any."""
    for layer in get_forward_context().no_compile_layers.values():
        if buffers := getattr(layer, "_flashkda_buffer_specs", None):
            current_workspace_manager().get_simultaneous(*buffers)


def _write_pools(op: Any, step: Any, size: int, key: Tensor, gate: Tensor, bias: Tensor, positions: Tensor) -> None:
    """A pool that is not yet full waits in the tail cache."""
    pools, tails, width = op.k_cache.kv_cache, op.tail_cache.kv_cache, key.shape[1]
    tail_slots = get_attention_context(op.tail_cache.prefix)[0].slot_mapping
    if (prompts := slice(step.first_prompt_token, step.num_actual_tokens)).start < prompts.stop:
        new = key[prompts], gate[prompts]
        _kpool_compress_insert(*new, bias, pools, step.slot_mapping[prompts], size, width, round_scale=True)
        kpool_compress.kpool_seed_tail_cache(tails, *new, tail_slots[prompts], size, width)

    def by_request(values: Tensor) -> Tensor:
        if step.decodes is None:
            return values[: step.end].unflatten(0, (-1, step.parts[0].batch.next_n))
        return values[step.decodes] if values.dim() > 1 else values[step.decodes].where(step.decodes >= 0, -1)

    if step.first_prompt_token:
        new_keys, places = (
            map(by_request, (tail_slots, key, gate)),
            map(by_request, (step.slot_mapping, positions.int())),
        )
        kpool_compress.kpool_decode_update_and_maybe_write_cache_batched(
            pools, tails, *new_keys, bias, *places, size, width
        )
