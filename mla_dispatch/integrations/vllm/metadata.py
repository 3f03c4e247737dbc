"""Turns vLLM's description of a step into batches, for the attention layers and the indexer alike."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadata,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.attention.backends.mla.compressor_utils import get_compressed_slot_mapping
from vllm.v1.attention.backends.mla.sparse_utils import SparseMLAPrefillRoute
from vllm.v1.attention.ops.shardq import ShardQSplit, build_shardq_split
from vllm.v1.kv_cache_interface import KVCacheSpec

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.errors import CaptureError, InputError
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.integrations.vllm.converted import Prompts, worth_converting
from mla_dispatch.integrations.vllm.options import is_adaptive
from mla_dispatch.integrations.vllm.planning import plans_in
from mla_dispatch.integrations.vllm.prompts import PromptBuilder


class Part(NamedTuple):
    """Tokens that make one batch."""

    batch: Batch
    rows: slice  # of vLLM's buffer of picks
    tokens: Tensor | None = None  # of the step, where they are not those rows

    def of(self, tensor: Tensor) -> Tensor:
        if self.tokens is None:
            return tensor[self.rows]
        return tensor.view(torch.uint8)[self.tokens].view(tensor.dtype)  # not every torch can index FP8


@dataclass
class Step(AttentionMetadata):
    """All but `parts`, `first_row` and `to_convert` is there because vLLM's layers read it."""

    parts: list[Part]
    slot_mapping: Tensor
    seq_lens: Tensor
    query_start_loc: Tensor
    max_seq_len: int
    num_actual_tokens: int  # padding included, so there may be more than the parts have
    num_decodes: int  # vLLM sends "decodes" to forward_mqa, so only prompts on its dense path count as prefill
    num_decode_tokens: int
    prefill: Any = None
    shardq: Any = None
    first_row: int = 0
    to_convert: Prompts | None = None

    decode = None
    num_prefills = num_prefill_tokens = 0

    @property
    def end(self) -> int:
        return self.parts[-1].rows.stop

    def require_replayable(self, tensor: Tensor) -> None:
        uneven = self.parts[-1].batch.query_lens
        if uneven and tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            raise CaptureError("a graph cannot replay uneven query lengths; use cudagraph_mode FULL_DECODE_ONLY")


class StepBuilder(AttentionMetadataBuilder[Step]):
    def __init__(
        self, kv_cache_spec: KVCacheSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        ranks = vllm_config.parallel_config.decode_context_parallel_size if kv_cache_spec.dcp_sharded else 1
        self._positions_per_page = kv_cache_spec.block_size * ranks
        self._max_next_n = max_decode_query_len(vllm_config)
        self._max_context = vllm_config.model_config.max_model_len
        self._trimmed_lens = None  # adaptive verification cuts drafts short on the device
        if is_adaptive(vllm_config):
            most = vllm_config.scheduler_config.max_num_batched_tokens
            self._trimmed_lens = torch.zeros(most, dtype=torch.int32, device=device)
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        self._shards_prompts = any(getattr(layer, "use_shardq", False) for layer in layers)
        self._converts = getattr(getattr(layers[0], "impl", None), "converts_prompts", False)
        self._prompts = None
        if hasattr(layers[0], "prefill_backend") and (layers[0].prefill_backend or self._shards_prompts):
            self._prompts = PromptBuilder(kv_cache_spec, layer_names, vllm_config, device)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec) -> AttentionCGSupport:
        plans = plans_in(vllm_config)
        capturable = plans and all(plan.cudagraph for plan in plans)
        return AttentionCGSupport.UNIFORM_BATCH if capturable else AttentionCGSupport.NEVER

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec) -> int | None:
        return max_decode_query_len(vllm_config) if is_adaptive(vllm_config) else None

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Step:
        common = common_attn_metadata
        if common.causal is not True:
            raise InputError("the mla-dispatch plugin serves causal attention only")
        requests, tokens = common.num_reqs, common.num_actual_tokens
        query_lens = common.query_start_loc_cpu[: requests + 1].diff().tolist()
        split = build_shardq_split(common, self.vllm_config) if self._shards_prompts else None
        parts = self._parts(common, query_lens, split)
        lengths = common.seq_lens, common.query_start_loc, common.max_seq_len
        step = Step(parts, self._slot_mapping(common), *lengths, tokens, requests, tokens)
        if self._prompts and (split or self._prompts.may_be_dense(common, query_lens)):
            stock = self._prompts.build(common_prefix_len, common)
            if split:
                stock.shardq.attn_metadata = replace(step, first_row=split.num_decode_tokens)
                step.shardq = stock.shardq
            elif stock.prefill is not None and stock.prefill.route is SparseMLAPrefillRoute.DENSE_MHA:
                step.prefill = stock.prefill
                step.num_decodes, step.num_decode_tokens = stock.num_decodes, stock.num_decode_tokens
        if self._converts and not split and step.prefill is None:
            page, decodes = self._positions_per_page, self._count_decodes(query_lens)
            used = self._table(common)[:, : ceil_div(common.max_seq_len, page)]
            step.to_convert = worth_converting(used, common.seq_lens, page, query_lens, decodes)
        return step

    def _table(self, common: CommonAttentionMetadata) -> Tensor:
        return common.block_table_tensor[: common.num_reqs]

    def _slot_mapping(self, common: CommonAttentionMetadata) -> Tensor:
        return common.slot_mapping

    def _parts(self, common: CommonAttentionMetadata, query_lens: list[int], split: ShardQSplit | None) -> list[Part]:
        """One for most steps. Decodes, which vLLM puts first, get their own where the prompts are treated otherwise."""
        table, seq_lens = self._table(common), common.seq_lens[: common.num_reqs]
        full = table[:, : ceil_div(self._max_context, self._positions_per_page)]
        used = full[:, : ceil_div(common.max_seq_len, self._positions_per_page)]
        if split is None and self._trimmed_lens is None:
            next_n = _uniform_length(query_lens)
            if 0 < next_n <= self._max_next_n and len(query_lens) * next_n <= common.num_actual_tokens:
                # Views of the runner's own buffers, at full width: a captured graph reads each later step from them.
                return [_part(Batch.decode(full, seq_lens, next_n))]
            return [_part(Batch.ragged(used, seq_lens, query_lens))]

        if split:
            decodes = int(np.searchsorted(np.cumsum(query_lens), split.num_decode_tokens, side="right"))
        else:
            decodes = self._count_decodes(query_lens)
        if decodes == len(query_lens):
            return [
                _part(Batch.ragged(full, seq_lens, self._lens(common, decodes), num_tokens=common.num_actual_tokens))
            ]
        first = sum(query_lens[:decodes])
        if self._trimmed_lens is None:
            leading = Batch.ragged(used[:decodes], seq_lens[:decodes], query_lens[:decodes])
        else:
            leading = Batch.ragged(used[:decodes], seq_lens[:decodes], self._lens(common, decodes), num_tokens=first)
        prompts = used[decodes:], seq_lens[decodes:], query_lens[decodes:]
        last = _share_of(*prompts, split) if split else _part(Batch.ragged(*prompts), first)
        return [_part(leading), last] if first else [last]

    def _count_decodes(self, query_lens: list[int]) -> int:
        return next((n for n, count in enumerate(query_lens) if count > self._max_next_n), len(query_lens))

    def _lens(self, common: CommonAttentionMetadata, requests: int) -> Tensor:
        """The device's query lengths, where a graph will find each later step's."""
        assert self._trimmed_lens is not None
        starts = common.query_start_loc
        return torch.sub(starts[1 : requests + 1], starts[:requests], out=self._trimmed_lens[:requests])


class EntryBuilder(StepBuilder):
    """For a cache with one entry for several tokens. vLLM's writers ask it which tokens complete one, and where."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        most = self.vllm_config.scheduler_config.max_num_batched_tokens
        self._entry_slots = torch.empty(most, dtype=torch.int64, device=self.device)

    def _slot_mapping(self, common: CommonAttentionMetadata) -> Tensor:
        """Not `plan.new_slots`, which would also place the cached tokens that vLLM replays to refill a window."""
        ratio, entries = self.kv_cache_spec.tokens_per_state, int(self.kv_cache_spec.num_states)
        if ratio == 1:
            return common.slot_mapping
        step = common.slot_mapping, common.query_start_loc, common.seq_lens, common.block_table_tensor
        return get_compressed_slot_mapping(common.num_actual_tokens, *step, entries, ratio, out=self._entry_slots)


def _part(batch: Batch, first: int = 0, tokens: Tensor | None = None) -> Part:
    return Part(batch, slice(first, first + batch.num_tokens), tokens)


def _share_of(table: Tensor, seq_lens: Tensor, query_lens: list[int], split: ShardQSplit) -> Part:
    """This rank's tokens of the prompts. Each unbroken run of them is a request that ends where the run does."""
    tokens, ends = split.local_token_ids, np.cumsum(query_lens)
    requests = np.searchsorted(ends, tokens, side="right")
    lasts = np.flatnonzero(np.append((np.diff(tokens) != 1) | (np.diff(requests) != 0), True))
    runs = np.stack([requests[lasts], ends[requests[lasts]] - 1 - tokens[lasts]]).astype(np.int32)
    owner, later = async_tensor_h2d(runs, device=table.device)
    batch = Batch.ragged(table[owner], seq_lens[owner] - later, np.diff(lasts, prepend=-1).tolist())
    first = split.num_decode_tokens
    return _part(batch, first, async_tensor_h2d(tokens + first, device=table.device))


def _uniform_length(query_lens: list[int]) -> int:
    """The length that all requests share, padding at the end aside; 0 if they differ."""
    real = query_lens[: len(query_lens) - query_lens.count(0)]
    return real[0] if len(set(real)) == 1 else 0
