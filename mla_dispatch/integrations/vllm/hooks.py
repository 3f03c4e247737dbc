"""What turning the plugin on does to vLLM. Each hook leaves layers on other backends as they were."""

import functools

from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from mla_dispatch.errors import ConfigError
from mla_dispatch.integrations.vllm.backend import DispatchBackend
from mla_dispatch.integrations.vllm.indexer import DispatchIndexer
from mla_dispatch.integrations.vllm.planning import canonical_cache_dtype, logger

BACKEND_PATH = ".".join(DispatchBackend.full_cls_name())


def install(greeting: str) -> None:
    # A name of our own would not survive a spawned worker, which unpickles its config before it loads plugins.
    custom = AttentionBackendEnum.CUSTOM
    if custom.is_overridden():
        if custom.get_path() == BACKEND_PATH:
            return
        raise ConfigError(
            f"vLLM's CUSTOM attention backend is taken by {custom.get_path()}; "
            "leave that plugin out with VLLM_PLUGINS, or turn the mla-dispatch plugin off"
        )
    register_backend(custom, BACKEND_PATH)
    SparseAttnIndexer.register_oot(DispatchIndexer)
    _canonicalize_for_our_backend()
    logger.info(greeting)


def _canonicalize_for_our_backend() -> None:
    """vLLM turns fp8 into fp8_ds_mla for the backends that it knows by name. Ours would get 576-byte rows."""
    original = mla_attention._canonicalize_sparse_mla_kv_cache_dtype

    @functools.wraps(original)
    def canonicalize(attn_backend: type, kv_cache_dtype: str) -> str:
        if issubclass(attn_backend, DispatchBackend):
            return canonical_cache_dtype(kv_cache_dtype)
        return original(attn_backend, kv_cache_dtype)

    mla_attention._canonicalize_sparse_mla_kv_cache_dtype = canonicalize
