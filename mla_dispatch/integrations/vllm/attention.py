"""One vLLM layer's write, select and attend, on vLLM's own tensors.

vLLM keeps token positions in `topk_indices_buffer`; we keep cache slots there. They mean the same in every layer
and pipeline stage, since one block table serves them all.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_dcp_group, get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.sparse_mla_attention import SparseMLACommonImpl
from vllm.model_executor.layers.sparse_attn_indexer import should_skip_indexer_scoring
from vllm.platforms import current_platform

from mla_dispatch.errors import ConfigError
from mla_dispatch.inputs.cache import Cache
from mla_dispatch.integrations.vllm import converted
from mla_dispatch.integrations.vllm.metadata import Step
from mla_dispatch.integrations.vllm.options import V32, WAY_OUT
from mla_dispatch.integrations.vllm.planning import cache_scales, plan_for, wrapped
from mla_dispatch.runtime.plan import Plan
from mla_dispatch.spec import ModelSpec

DENSE_ON = (9, 10)  # the GPUs on which vLLM's own sparse backends take the dense path


class DispatchAttention(SparseMLACommonImpl):
    """Its base brings vLLM's dense attention, and says when prompts are dealt out to the ranks."""

    use_shardq: bool
    supports_dense_mha_prefill: bool
    supports_pcp = False
    supports_dcp = supports_shardq = can_return_lse_for_decode = True
    supports_mtp_with_cp_non_trivial_interleave_size = True

    # Other models' indexers have rules of their own, or call vLLM's kernels by ways that we do not replace.
    known_indexers: tuple[str, ...] = (
        "vllm.models.deepseek_v32.attention",
        "vllm.model_executor.models.deepseek_v2",
        "vllm.models.hy_v4.nvidia.attention",
    )
    page_sizes: tuple[int, ...] = (V32.block_size,)

    def __init__(
        self,
        *,
        indexer: Any,
        topk_indices_buffer: Tensor,
        sinks: Tensor | None = None,
        index_group_builder: Any = None,  # it turns positions into slots, and `select` gives slots
        **arguments: Any,
    ) -> None:
        if indexer is not None and type(indexer).__module__ not in self.known_indexers:
            raise ConfigError(f"the mla-dispatch plugin does not know this model's {type(indexer).__name__}. {WAY_OUT}")
        super().__init__(**arguments)
        self.init_topk_indices_buffer(indexer, topk_indices_buffer)
        config = get_current_vllm_config()
        self._sinks, self._scales = sinks, cache_scales(config)
        self._index_name = None if indexer is None else indexer.k_cache.prefix
        if indexer is not None:
            indexer.indexer_op.k_cache.dispatch_attention = self

        # Either way with prompts would give a token other bits in prefill than in decode.
        plain = not envs.VLLM_BATCH_INVARIANT and self.dcp_world_size == 1
        self.use_shardq = self.use_shardq and plain and config.attention_config.sparse_mla_shard_q_mode == "default"
        self.supports_dense_mha_prefill = self.supports_dense_mha_prefill and plain and sinks is None
        self.supports_dense_mha_prefill &= current_platform.get_device_capability().major in DENSE_ON
        self.masked_mha_available = False

        def plan(spec: ModelSpec, **options: Any) -> Plan:
            return plan_for(config, spec, self.kv_cache_dtype, topk_indices_buffer.device, *self.page_sizes, **options)

        spec, sharding, gathered = self._spec(config.model_config.hf_text_config), {}, 1
        if self.dcp_world_size > 1:
            interleave, gathered = config.parallel_config.cp_kv_cache_interleave_size, self.dcp_world_size
            sharding = {"shard": "context", "group": get_dcp_group().device_group, "interleave": interleave}
        elif self.use_shardq:
            gathered = get_tp_group().world_size
        self.plan = self._gathered_plan = plan(spec, **sharding)
        if gathered > 1:  # vLLM hands `forward_mqa` several ranks' heads, and sorts out the results itself
            self._gathered_plan = plan(_attention_alone(spec, gathered), share_workspace=self.plan)
        self.dispatch_plans = self.plan, self._gathered_plan
        self.converts_prompts = plain and converted.suits(self.plan)

    def select(
        self, cache_name: str, q: Tensor, key: Tensor | None, weights: Tensor, slots: Tensor, dense_layer: str
    ) -> None:
        """Stores the new indexer keys, unless vLLM already has, and puts each token's choice in `slots`.

        vLLM names its `dense_layer` if no one needs the choice when that layer attends densely.
        """
        if (index := self._index(cache_name, q)) is None:
            return
        step, cache = index
        if key is not None:
            tokens = min(len(step.slot_mapping), len(key))
            self.plan.write(cache, None, None, key[:tokens], step.slot_mapping[:tokens])
        mode = get_forward_context().cudagraph_runtime_mode
        if dense_layer and should_skip_indexer_scoring(get_attention_context(dense_layer)[0], mode):
            return
        for part in step.parts:
            self.plan.select(cache, part.of(q), part.of(weights), part.batch, out=slots[part.rows])
        self._clear_padding(step, slots)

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
            cache = wrapped(self.plan, "kv", kv_cache, self._scales)
            self.plan.write(cache, kv_c_normed[:tokens], k_pe[:tokens].flatten(1), None, slot_mapping[:tokens])

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Step, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        self._check_tables(attn_metadata)
        tokens, heads, _ = (q[0] if isinstance(q, tuple) else q).shape
        plan, sink = self.plan, self._sinks
        if heads != self.num_heads:
            plan, sink = self._gathered_plan, None if sink is None else get_tp_group().all_gather(sink.data, dim=0)
        cache = wrapped(plan, "kv", kv_c_and_k_pe_cache, self._scales)
        slots = self.topk_indices_buffer[attn_metadata.first_row : attn_metadata.first_row + tokens]
        if self.need_to_return_lse_for_decode:
            return plan.attend(cache, q, slots, return_lse=True)
        if attn_metadata.to_convert is None or not isinstance(q, tuple):
            return plan.attend(cache, q, slots, sink=sink), None
        (first, table), (latent, rope) = attn_metadata.to_convert, q
        out = latent.new_empty(latent.shape)
        plan.attend(cache, (latent[:first], rope[:first]), slots[:first], out=out[:first])
        prompts = latent[first:], rope[first:]
        converted.attend(kv_c_and_k_pe_cache, table, prompts, slots[first:], self.scale, out[first:])
        return out, None

    def _spec(self, model: Any) -> ModelSpec:
        return ModelSpec(
            num_heads=self.num_heads,
            index_heads=model.index_n_heads,
            topk=model.index_topk,
            softmax_scale=self.scale,
            kv_lora_rank=self.kv_lora_rank,
            rope_dim=self.qk_rope_head_dim,
            index_dim=model.index_head_dim,
            sinks=self._sinks is not None,
        )

    def _index(self, cache_name: str, q: Tensor) -> tuple[Step, Cache] | None:
        """None in the run from which vLLM sizes its caches. That skips attention, so it is shown the memory."""
        if not get_forward_context().attn_metadata:
            copies = self.supports_dense_mha_prefill or self.use_shardq or self.converts_prompts
            rows = 3 if copies else 2  # queries, outputs and their copies
            q.new_empty((rows, len(q), self.num_heads * self.dcp_world_size, self.head_size), dtype=torch.bfloat16)
            return None
        step, _, index, _ = get_attention_context(cache_name)
        step.require_replayable(q)
        return step, wrapped(self.plan, "index", index, self._scales)

    def _clear_padding(self, step: Step, slots: Tensor) -> None:
        if step.parts[-1].tokens is None:
            slots[step.end : step.num_actual_tokens].fill_(-1)

    def _check_tables(self, step: Step) -> None:
        if self._index_name is None:
            return
        ours, indexers = step.parts[0], get_attention_context(self._index_name)[0].parts[0]
        if ours.tokens is None and ours.batch.block_table.data_ptr() != indexers.batch.block_table.data_ptr():
            raise ConfigError(
                "vLLM put the MLA and indexer caches in different cache groups, and the mla-dispatch plugin needs "
                f"them to share page numbers. {WAY_OUT}"
            )


def _attention_alone(spec: ModelSpec, ranks: int) -> ModelSpec:
    lists: Any = {"index_heads": 0, "index_ratio": 1, "index_groups": None, "index_budget": 0}
    return replace(spec, num_heads=spec.num_heads * ranks, topk=spec.slot_width, **lists)
