"""What DeepSeek-V4 and V4.1 share. Our selection and attention go into vLLM's layer, which keeps its writers.

vLLM lists each token's window, since drafts and replayed prefixes bend its rule. The buffer of picks holds positions,
as in vLLM, whose indexer fills it itself while a context is short.
"""

from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.v1.attention.backends.mla.compressor_utils import get_dspark_swa_index_width
from vllm.v1.attention.backends.mla.indexer import DeepseekV4IndexerBackend

from mla_dispatch.arithmetic import ceil_div, round_up
from mla_dispatch.integrations.common.wrapping import wrap
from mla_dispatch.integrations.vllm.backend import DispatchBackend
from mla_dispatch.integrations.vllm.indexer import choose_key_scales
from mla_dispatch.integrations.vllm.metadata import EntryBuilder, Step
from mla_dispatch.integrations.vllm.options import is_ours
from mla_dispatch.integrations.vllm.planning import plan_for, wrapped
from mla_dispatch.spec import SLOT_ALIGNMENT, ModelSpec

WRITERS_HEADS = (8, 16, 32, 64, 128)  # what vLLM's kernel that norms and rotates the query is built for
UNSELECTED_RATIO = 128  # such a layer attends to every entry


def offer(model: ModuleType, layer: type) -> None:
    wrap(model, "_select_dsv4_attn_cls", lambda stock, config: layer if is_ours(config) else stock(config))


def without_flashmla(windows: Any) -> type:
    """vLLM's backend of a window's cache, whose builder would ask FlashMLA for schedules."""

    class WindowBuilder(windows.get_builder_cls()):  # type: ignore[misc]
        def build_tile_scheduler(self, num_decode_tokens: int) -> Any:
            return super().build_tile_scheduler(0)

    class WindowBackend(windows):
        @staticmethod
        def get_builder_cls() -> type:
            return WindowBuilder

    return WindowBackend


class EntryBackend(DispatchBackend):
    """Of the compressed caches, and of their indexers'."""

    supported_kv_cache_layouts = DeepseekV4IndexerBackend.supported_kv_cache_layouts

    @staticmethod
    def get_builder_cls() -> type:
        return EntryBuilder


class NoIndexerOp(torch.nn.Module):
    """In the place of vLLM's op, which insists on DeepGEMM. It only keeps the layer's part in V4.1's candidates."""

    def __init__(
        self, *_: Any, candidate_blocks: Tensor | None = None, candidate_write: bool = False, **__: Any
    ) -> None:
        super().__init__()
        self.candidates, self.makes_candidates = candidate_blocks, candidate_write


class CompressedAttention:
    """Goes before vLLM's FlashMLA layer in a class's bases."""

    def __init__(self: Any, vllm_config: VllmConfig, *arguments: Any, **options: Any) -> None:
        choose_key_scales(vllm_config)
        super().__init__(vllm_config, *arguments, **options)  # type: ignore[call-arg]
        window_page, ratio = self.swa_cache_layer.block_size, self.compress_ratio
        page_size = self.backend_cls.block_size // ratio if self._entries_name else window_page
        spec, device = self._spec(vllm_config), self.attn_sink.device
        self.plan = plan_for(vllm_config, spec, self.kv_cache_dtype, device, page_size, window_page)
        self.dispatch_plans = (self.plan,)
        if self.indexer is not None:
            backend = self.backend_cls
            self.indexer.k_cache.get_attn_backend = lambda: backend

    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        return next((heads for heads in WRITERS_HEADS if heads >= num_heads), num_heads)

    @eager_break_during_capture
    def _sparse_indexer_and_attn(
        self: Any,
        hidden_states: Tensor,
        index_q: Tensor | None,
        index_q_scale: None,
        index_weights: Tensor | None,
        q: Tensor,
        kv: Tensor,
        positions: Tensor,
        out: Tensor,
    ) -> None:
        if not isinstance(get_forward_context().attn_metadata, dict):  # the run from which vLLM sizes its caches
            q.new_empty((len(q), self.plan.spec.topk), dtype=torch.int32)
            out.zero_()
            return
        if index_q is not None:
            self._select(index_q, index_weights)
        self.forward_mqa(q, kv, positions, out)

    def forward_mqa(self: Any, q: Tensor, kv: Tensor, positions: Tensor, output: Tensor) -> None:
        lists, _, window, _ = get_attention_context(self.swa_cache_layer.prefix)
        near = far = wrapped(self.plan, "kv", window, "pow2")
        first, end, slots = lists.num_decode_tokens, lists.num_decode_tokens + lists.num_prefill_tokens, None
        if self._entries_name:
            step, _, entries, _ = get_attention_context(self._entries_name)
            step.require_replayable(q)
            far, slots, end = wrapped(self.plan, "kv", entries, "pow2"), self._entry_slots(step), step.end
        for start, stop, recent in (
            (0, min(first, end), lists.decode_swa_indices),
            (first, end, lists.prefill_swa_indices),
        ):
            if start < stop:
                picks, beside = None if slots is None else slots[start:stop], (near, recent[: stop - start, 0])
                self.plan.attend(far, q[start:stop], picks, sink=self.attn_sink, window=beside, out=output[start:stop])
        output[end:].zero_()

    def _select(self: Any, q: Tensor, weights: Tensor) -> None:
        step, _, index, _ = get_attention_context(self.indexer.k_cache.prefix)
        cache, op = wrapped(self.plan, "index", index, "pow2"), self.indexer.indexer_op
        for part in step.parts:
            out, options = (None, self.topk_indices_buffer[part.rows]), {"return_positions": True}
            if op.makes_candidates:
                out, options["return_candidates"] = (*out, op.candidates[part.rows]), True  # type: ignore[assignment]
            elif op.candidates is not None:
                options["candidates"] = op.candidates[part.rows]
            self.plan.select(cache, part.of(q), part.of(weights), part.batch, out=out, **options)

    def _entry_slots(self: Any, step: Step) -> Tensor:
        plan, width = self.plan, self.plan.spec.topk
        if self.compress_ratio == UNSELECTED_RATIO:
            width = min(width, round_up(step.parts[0].batch.block_table.shape[1] * plan.page_size, SLOT_ALIGNMENT))
        slots = step.seq_lens.new_empty((step.end, width))
        for batch, rows, _ in step.parts:
            if self.compress_ratio == UNSELECTED_RATIO:
                plan.recent(batch, width, UNSELECTED_RATIO, out=slots[rows])
            else:
                plan.slots_at(self.topk_indices_buffer[rows], batch, out=slots[rows])
        return slots

    def _spec(self: Any, config: VllmConfig) -> ModelSpec:
        model, drafts, window = config.model_config.hf_config, config.speculative_config, self.window_size
        if drafts is not None and drafts.use_dspark():  # a block of its drafts sees itself whole
            window = get_dspark_swa_index_width(window, drafts.num_speculative_tokens)
        widths = self.nope_head_dim, self.rope_head_dim, model.index_head_dim
        spec = ModelSpec(
            self.padded_heads, 0, 0, self.scale, *widths, value_dim=self.head_dim, sinks=True, window=window
        )
        if self.compress_ratio == UNSELECTED_RATIO:
            entries = round_up(ceil_div(config.model_config.max_model_len, UNSELECTED_RATIO), SLOT_ALIGNMENT)
            return replace(spec, topk=entries, index_ratio=UNSELECTED_RATIO)
        if self._entries_name:
            spec = replace(spec, topk=model.index_topk, index_ratio=self.compress_ratio)
        if self.indexer is None:
            return spec
        spec = replace(spec, index_heads=model.index_n_heads)
        if (candidates := self.indexer.indexer_op.candidates) is None:
            return spec
        return replace(spec, candidate_blocks=candidates.shape[1], candidate_block_size=self.candidate_block_size)
