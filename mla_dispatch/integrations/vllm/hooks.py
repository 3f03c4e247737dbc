"""What turning the plugin on does to vLLM. Each hook leaves layers on other backends as they were."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.model_executor.models import ModelRegistry
from vllm.v1.attention import selector
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from mla_dispatch.errors import ConfigError
from mla_dispatch.integrations.common.wrapping import wrap
from mla_dispatch.integrations.vllm.backend import DispatchBackend
from mla_dispatch.integrations.vllm.indexer import DispatchIndexer
from mla_dispatch.integrations.vllm.options import choose_backend, logger
from mla_dispatch.integrations.vllm.planning import canonical_cache_dtype

BACKEND_PATH = ".".join(DispatchBackend.full_cls_name())
NO_ROPE_HEAD_SIZE = 512
# A model's code takes seconds to import, and needs libraries that others do not. So ours follows when vLLM loads it.
ADAPTERS = {
    "glm5next.nvidia.sparse_indexer": "pooled",
    "deepseek_v4.nvidia.model": "v4",
    "deepseek_v41.nvidia.model": "v41",
}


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
    wrap(EngineArgs, "create_engine_config", _create_engine_config)
    wrap(type(ModelRegistry), "resolve_model_cls", _resolve_model_class)
    wrap(selector, "_cached_get_attn_backend", _backend_for_layer)
    wrap(mla_attention, "_canonicalize_sparse_mla_kv_cache_dtype", _cache_dtype)
    logger.info(greeting)


def _create_engine_config(stock: Callable[..., VllmConfig], *arguments: Any, **options: Any) -> VllmConfig:
    config = stock(*arguments, **options)
    choose_backend(config)
    return config


def _resolve_model_class(stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    resolved = stock(*arguments, **options)
    for theirs, ours in ADAPTERS.items():
        if f"vllm.models.{theirs}" in sys.modules:
            import_module(f"{__package__}.{ours}")
    return resolved


def _backend_for_layer(stock: Callable[..., type], backend: Any, attn_selector_config: Any, **options: Any) -> type:
    """Dense layers, such as a draft model's, inherit the backend of the sparse ones. vLLM chooses for them."""
    if backend is AttentionBackendEnum.CUSTOM and not attn_selector_config.use_sparse:
        backend = None
    if backend is AttentionBackendEnum.CUSTOM and attn_selector_config.head_size == NO_ROPE_HEAD_SIZE:
        return import_module(f"{__package__}.pooled").PooledBackend
    return stock(backend=backend, attn_selector_config=attn_selector_config, **options)


def _cache_dtype(stock: Callable[..., str], attn_backend: type, kv_cache_dtype: str) -> str:
    """vLLM turns fp8 into fp8_ds_mla for the backends that it knows by name. Ours would get 576-byte rows."""
    if issubclass(attn_backend, DispatchBackend):
        return canonical_cache_dtype(kv_cache_dtype)
    return stock(attn_backend, kv_cache_dtype)
