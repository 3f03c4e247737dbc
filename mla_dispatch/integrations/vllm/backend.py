"""How the plugin describes itself to vLLM's backend selection and cache planning."""

from typing import ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.kv_cache_interface import KVCacheSpec

from mla_dispatch.integrations.vllm.options import CACHE_DTYPES, V32


class DispatchBackend(AttentionBackend):
    """Also the backend of the indexer's cache, whose usual metadata builder calls DeepGEMM."""

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar[list[str]] = CACHE_DTYPES
    block_size: ClassVar[int] = V32.block_size

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        from mla_dispatch.integrations.vllm.attention import DispatchAttention  # only workers need its imports

        return DispatchAttention

    @staticmethod
    def get_builder_cls() -> type:
        from mla_dispatch.integrations.vllm.metadata import StepBuilder

        return StepBuilder

    @classmethod
    def get_supported_kernel_block_sizes(cls, kv_cache_spec: KVCacheSpec | None = None) -> list[int]:
        return [cls.block_size]

    @classmethod
    def supports_block_size(cls, block_size: int | None) -> bool:
        return block_size in (None, cls.block_size)

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [576]

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True
