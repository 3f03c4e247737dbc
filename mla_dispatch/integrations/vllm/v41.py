"""DeepSeek-V4.1's layer. Importing this puts it among vLLM's choices."""

from typing import Any

from vllm.config import VllmConfig
from vllm.models.deepseek_v41 import attention
from vllm.models.deepseek_v41.nvidia import flashmla, model

from mla_dispatch.errors import ConfigError
from mla_dispatch.integrations.vllm import compressed
from mla_dispatch.integrations.vllm.options import V41, WAY_OUT


class Backend(compressed.EntryBackend):
    block_size = V41.block_size


class Indexer(attention.DeepseekV4Indexer):
    attn_cls = compressed.NoIndexerOp


class Attention(compressed.CompressedAttention, flashmla.DeepseekV4FlashMLAAttention):
    backend_cls = Backend
    swa_backend_cls = compressed.without_flashmla(flashmla.DeepseekSparseSWAFlashMLABackend)

    def __init__(self, vllm_config: VllmConfig, *arguments: Any, **options: Any) -> None:
        if attention._use_v41_mxfp8_kv_record():
            raise ConfigError(
                "on SM80 and SM100, vLLM keeps DeepSeek-V4.1's caches in 528-byte and 288-byte rows, which "
                f"mla-dispatch does not read. {WAY_OUT}"
            )
        vllm_config.attention_config.indexer_sparse_logits = False  # vLLM's own kernels for candidates
        super().__init__(vllm_config, *arguments, **options)

    @property
    def _entries_name(self) -> str | None:
        return self.compressed_cache_prefix

    def _indexer_cls(self, k_cache: Any) -> type:
        return Indexer


compressed.offer(model, Attention)
