"""vLLM's own two ways with prompts: dense attention over short ones, and long ones dealt out to the ranks."""

from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import CommonAttentionMetadata

MOST_SPARSE_TOKENS = 256  # of a request that is not worth expanding its keys for, as in vLLM's own backends


class PromptBuilder(SparseMLACommonMetadataBuilder):
    metadata_cls = SparseMLACommonMetadata

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._init_reorder_batch_threshold(MOST_SPARSE_TOKENS, supports_spec_as_decode=True)
        self.topk_mask_workspace = None  # for a third way, which reads picks as positions

    @staticmethod
    def determine_chunked_prefill_workspace_size(vllm_config: VllmConfig) -> int:
        """Cached keys are expanded no more than a step's worth at a time, which the profile run has shown."""
        return max(vllm_config.scheduler_config.max_num_batched_tokens, vllm_config.cache_config.block_size)

    def may_be_dense(self, common: CommonAttentionMetadata, query_lens: list[int]) -> bool:
        """Spares most steps a call of `build`, which decides."""
        if self._prefill_backend is None or max(query_lens, default=0) <= self.reorder_batch_threshold:
            return False
        lengths = zip(common.seq_lens_cpu_upper_bound.tolist(), query_lens, strict=False)
        return all(length <= self.topk_tokens for length, new in lengths if new > self.reorder_batch_threshold)
