"""DeepSeek-V4's layer. Importing this puts it among vLLM's choices."""

from typing import Any

from vllm.models.deepseek_v4.attention import DeepseekV4Indexer
from vllm.models.deepseek_v4.nvidia import flashmla, model

from mla_dispatch.integrations.vllm import compressed
from mla_dispatch.integrations.vllm.options import V4


class Backend(compressed.EntryBackend):
    block_size = V4.block_size


class Indexer(DeepseekV4Indexer):
    def _get_attn_cls(self) -> type:
        return compressed.NoIndexerOp


class Attention(compressed.CompressedAttention, flashmla.DeepseekV4FlashMLAAttention):
    backend_cls = Backend
    swa_backend_cls = compressed.without_flashmla(flashmla.DeepseekSparseSWAFlashMLABackend)

    @property
    def _entries_name(self) -> str | None:
        return self.prefix if self.compress_ratio > 1 else None

    def _get_indexer_cls(self, vllm_config: Any) -> type:
        return Indexer


compressed.offer(model, Attention)
