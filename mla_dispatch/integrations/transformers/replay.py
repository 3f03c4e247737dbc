"""Replays a layer's projections from a CUDA graph while it decodes.

They are most of a decode step's launches, and depend on the weights only. So one graph outlives every cache.
"""

import functools
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v32.modeling_deepseek_v32 import DeepseekV32RMSNorm
from transformers.models.glm_moe_dsa.modeling_glm_moe_dsa import GlmMoeDsaRMSNorm

from mla_dispatch.integrations.transformers.projections import Projected, project
from mla_dispatch.integrations.transformers.rotation import Rotations
from mla_dispatch.streams import raw_stream

MOST_TOKENS = 64  # above this the GPU is busy for longer than the launches take
EAGER_STEPS = 2  # a capture costs a few steps, so it waits until a batch size has lasted

ATTENTION_PARTS = ("q_a_proj", "q_a_layernorm", "q_b_proj", "kv_a_proj_with_mqa", "kv_a_layernorm")
INDEXER_PARTS = ("wq_b", "wk", "k_norm", "weights_proj")
STOCK_PARTS = (nn.Linear, nn.LayerNorm, DeepseekV32RMSNorm, GlmMoeDsaRMSNorm)

_capturing = threading.Lock()  # captures share a stream


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Projected


class Replay:
    """Hold `lock` from `project` until the results have been used: the next replay overwrites them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.forget()

    def forget(self) -> None:
        self._key: list[object] | None = None
        self._repeats = 0
        self._graph: _Graph | None = None

    def project(self, module: Any, hidden: Tensor, turns: Rotations, keys: Tensor) -> Projected:
        key = _key(module, hidden, keys)
        if key != self._key:
            self.forget()
            self._key = key
        self._repeats += 1
        if key is None or self._repeats <= EAGER_STEPS:
            return project(module, hidden, turns, keys)
        if self._graph is None:
            self._graph = _capture(module, hidden, turns, keys)
        graph, inputs, outputs = self._graph
        inputs[0].copy_(hidden)
        inputs[1].copy_(turns.entries)
        graph.replay()
        return outputs

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the model captures anew."""
        return Replay, ()


def _key(module: Any, hidden: Tensor, keys: Tensor) -> list[object] | None:
    """All that a graph depends on, or None if a replay would skip a hook, an adapter or an offloaded weight."""
    device = hidden.device
    if device.type != "cuda" or hidden.shape[0] > MOST_TOKENS or torch.is_autocast_enabled("cuda"):
        return None
    if raw_stream(device.index):  # only the default stream orders all uses of the buffers
        return None
    key: list[object] = [hidden.shape, hidden.dtype, keys.data_ptr()]
    children = module._modules
    parts = [children[name] for name in ATTENTION_PARTS]
    if (indexer := children.get("indexer")) is not None:
        parts += [indexer._modules[name] for name in INDEXER_PARTS]
    for part in parts:
        if type(part) not in STOCK_PARTS or part._forward_hooks or part._forward_pre_hooks:
            return None
        if "forward" in part.__dict__ and "_hf_hook" not in part.__dict__:
            return None
        for weight in part._parameters.values():
            if weight is not None:
                if type(weight) is not nn.Parameter or not weight.is_cuda:
                    return None
                key.append(weight.data_ptr())
    return key


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _capture(module: Any, hidden: Tensor, turns: Rotations, keys: Tensor) -> _Graph:
    graph, side, main = torch.cuda.CUDAGraph(), _capture_stream(hidden.device), torch.cuda.current_stream(hidden.device)
    with _capturing, torch.inference_mode(False), torch.no_grad(), torch.cuda.device(hidden.device):
        inputs = [hidden.clone(), turns.entries.clone()]
        arguments = module, inputs[0], turns.over(inputs[1]), keys
        side.wait_stream(main)
        with torch.cuda.stream(side):
            project(*arguments)  # cuBLAS sets itself up for this stream
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                outputs = project(*arguments)
            finally:
                graph.capture_end()
        main.wait_stream(side)
    return _Graph(graph, inputs, outputs)
