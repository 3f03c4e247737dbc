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
from vllm.utils import deep_gemm
from vllm.utils.torch_utils import direct_register_custom_op

from mla_dispatch.errors import ConfigError
from mla_dispatch.integrations.common.wrapping import wrap
from mla_dispatch.integrations.vllm.backend import DispatchBackend
from mla_dispatch.integrations.vllm.options import WAY_OUT, is_ours
from mla_dispatch.integrations.vllm.planning import plans_in
from mla_dispatch.integrations.vllm.queries import prepare_queries

OP_NAME = "mla_dispatch_select"
PLAIN_ARGUMENTS = 8  # the op's later parameters serve other models
FUSED_MODEL = "vllm.models.deepseek_v32.attention"
KEY_WRITERS = (
    "vllm.models.deepseek_v32.common.kernels",
    "vllm.models.deepseek_v4.common.ops.fused_compress_quant_cache",
    "vllm.models.glm5next.nvidia.ops.kpool_compress",
)


class DispatchIndexer(SparseAttnIndexer):
    """vLLM's own op, unless our attention backend is chosen: no other could read the slots that we select."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        config = get_current_vllm_config()
        self._ours = is_ours(config)
        choose_key_scales(config)
        if not self._ours:
            super().__init__(*arguments, **options)
            return
        given = inspect.signature(super().__init__).bind(*arguments, **options).arguments
        if extras := list(given)[PLAIN_ARGUMENTS:]:
            raise ConfigError(f"the mla-dispatch plugin does not know an indexer with {', '.join(extras)}. {WAY_OUT}")
        CustomOp.__init__(self)  # vLLM's constructor insists on DeepGEMM
        self.k_cache, self.topk_indices_buffer = given["k_cache"], given["topk_indices_buffer"]
        self.topk_backend, self.logits_dtype = "auto", torch.float32  # the fused model reads these to pass them on
        self.dense_mha_metadata_layer_name = ""
        self.k_cache.get_attn_backend = lambda: DispatchBackend
        _split_graphs_at_our_op(config)
        if FUSED_MODEL in sys.modules:  # it builds this op, and then calls the function behind it directly
            vars(sys.modules[FUSED_MODEL])["sparse_attn_indexer"] = _fused_model_indexer
            if not hasattr(sys.modules[FUSED_MODEL].fused_q, "__wrapped__"):
                wrap(sys.modules[FUSED_MODEL], "fused_q", prepare_queries)

    def forward(self, hidden_states: Tensor, q_quant: Tensor, k: Tensor | None, weights: Tensor) -> Tensor:
        if not self._ours:
            return super().forward(hidden_states, q_quant, k, weights)
        slots, dense_layer = self.topk_indices_buffer, self.dense_mha_metadata_layer_name
        torch.ops.vllm.mla_dispatch_select(self.k_cache.prefix, q_quant, k, weights, slots, dense_layer)
        return slots


def choose_key_scales(config: VllmConfig) -> None:
    """On SM100, vLLM's writers store a key's scale as four exponent bytes, for DeepGEMM. We read one float."""
    packs = (lambda: False) if is_ours(config) else deep_gemm.mqa_logits_use_mx_scales
    if packs() and plans_in(config):
        raise ConfigError(
            'on this GPU a sparse draft model needs "attention_backend": "CUSTOM" in its speculative config'
        )
    for writer in KEY_WRITERS:
        if writer in sys.modules:
            vars(sys.modules[writer])["mqa_logits_use_mx_scales"] = packs


def _split_graphs_at_our_op(config: VllmConfig) -> None:
    """Piecewise graphs must leave our op out wherever they leave out vLLM's."""
    ops = config.compilation_config.splitting_ops or []
    if "vllm::sparse_attn_indexer" in ops and f"vllm::{OP_NAME}" not in ops:
        ops.append(f"vllm::{OP_NAME}")


@eager_break_during_capture
def _select(cache_name: str, q: Tensor, key: Tensor | None, weights: Tensor, slots: Tensor, dense_layer: str) -> None:
    attention = getattr(get_forward_context().no_compile_layers[cache_name], "dispatch_attention", None)
    if attention is None:
        raise ConfigError(f"the model gave {cache_name} an attention backend of its own. {WAY_OUT}")
    attention.select(cache_name, q, key, weights, slots, dense_layer)


@functools.wraps(sparse_attn_indexer)
def _fused_model_indexer(*arguments: Any, **options: Any) -> Tensor:
    _, cache_name, _, q, _, key, weights, *_, slots = arguments
    if not hasattr(get_forward_context().no_compile_layers[cache_name], "dispatch_attention"):
        return sparse_attn_indexer(*arguments, **options)
    key = None if options["skip_k_cache_insert"] else key
    _select(cache_name, q, key, weights, slots, options["dense_mha_metadata_layer_name"])
    return slots


direct_register_custom_op(OP_NAME, _select, mutates_args=["slots"], fake_impl=lambda *arguments: None)
