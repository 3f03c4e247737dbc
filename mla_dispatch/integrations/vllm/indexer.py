"""The out-of-tree replacement of vLLM's sparse indexer op."""

import functools
import inspect
import sys
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer, sparse_attn_indexer
from vllm.utils.torch_utils import direct_register_custom_op
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from mla_dispatch.errors import ConfigError
from mla_dispatch.integrations.vllm.backend import DispatchBackend
from mla_dispatch.integrations.vllm.planning import logger

OP_NAME = "mla_dispatch_select"
PLAIN_ARGUMENTS = 8  # the op's later parameters serve other models
FUSED_MODEL = "vllm.models.deepseek_v32.attention"


class DispatchIndexer(SparseAttnIndexer):
    """vLLM's own op, unless our attention backend is chosen: no other could read the slots that we select."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        config = get_current_vllm_config()
        self._ours = _backend_is_ours(config)
        if not self._ours:
            logger.warning_once("mla-dispatch leaves this model to vLLM; choose it with --attention-backend CUSTOM")
            super().__init__(*arguments, **options)
            return
        given = inspect.signature(super().__init__).bind(*arguments, **options).arguments
        if extras := list(given)[PLAIN_ARGUMENTS:]:
            raise ConfigError(
                "the mla-dispatch plugin serves the indexer of DeepSeek-V3.2 and GLM-5, and this model's also takes "
                f"{', '.join(extras)}; drop --attention-backend CUSTOM"
            )
        CustomOp.__init__(self)  # vLLM's constructor insists on DeepGEMM
        self.k_cache, self.topk_indices_buffer = given["k_cache"], given["topk_indices_buffer"]
        self.topk_backend, self.logits_dtype = "auto", torch.float32  # the fused model reads these to pass them on
        self.k_cache.get_attn_backend = lambda: DispatchBackend
        _split_graphs_at_our_op(config)
        if FUSED_MODEL in sys.modules:  # it builds this op, and then calls the function behind it directly
            vars(sys.modules[FUSED_MODEL])["sparse_attn_indexer"] = _fused_model_indexer

    def forward(self, hidden_states: Tensor, q_quant: Tensor, k: Tensor | None, weights: Tensor) -> Tensor:
        if not self._ours:
            return super().forward(hidden_states, q_quant, k, weights)
        torch.ops.vllm.mla_dispatch_select(self.k_cache.prefix, q_quant, k, weights, self.topk_indices_buffer)
        return self.topk_indices_buffer


def _backend_is_ours(config: VllmConfig) -> bool:
    attention = config.attention_config
    return attention.backend_per_kind.get("mla_attention", attention.backend) is AttentionBackendEnum.CUSTOM


def _split_graphs_at_our_op(config: VllmConfig) -> None:
    """Piecewise graphs must leave our op out wherever they leave out vLLM's."""
    ops = config.compilation_config.splitting_ops or []
    if "vllm::sparse_attn_indexer" in ops and f"vllm::{OP_NAME}" not in ops:
        ops.append(f"vllm::{OP_NAME}")


@eager_break_during_capture
def _select(cache_name: str, q: Tensor, key: Tensor | None, weights: Tensor, slots: Tensor) -> None:
    attention = getattr(get_forward_context().no_compile_layers[cache_name], "dispatch_attention", None)
    if attention is None:
        raise ConfigError(f"the model gave {cache_name} an attention backend of its own; drop --attention-backend")
    attention.select(cache_name, q, key, weights, slots)


@functools.wraps(sparse_attn_indexer)
def _fused_model_indexer(*arguments: Any, **options: Any) -> Tensor:
    _, cache_name, _, q, _, key, weights, *_, slots = arguments
    if not hasattr(get_forward_context().no_compile_layers[cache_name], "dispatch_attention"):
        return sparse_attn_indexer(*arguments, **options)
    _select(cache_name, q, None if options["skip_k_cache_insert"] else key, weights, slots)
    return slots


direct_register_custom_op(OP_NAME, _select, mutates_args=["slots"], fake_impl=lambda *arguments: None)
