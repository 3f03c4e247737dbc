"""Replays a layer's projections from a CUDA graph while it decodes.

They are most of a decode step's launches, and depend on the weights only. So one graph outlives every cache.
"""

import functools
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mla_dispatch.integrations.transformers.layer import AttentionLayer, Projected, is_stock_norm
from mla_dispatch.integrations.transformers.rotation import Rotations
from mla_dispatch.integrations.transformers.survey import REPLACED, has_hooks, rewired
from mla_dispatch.streams import raw_stream

MOST_TOKENS = 64  # above this the GPU is busy for longer than the launches take
EAGER_STEPS = 2  # a capture costs a few steps, so it waits until a batch size has lasted

NOT_REPLAYED = ("o_proj", "o_a_proj", "o_b_proj", "rotary_emb")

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

    def project(self, layer: AttentionLayer, hidden: Tensor, turns: Rotations) -> Projected:
        key = _key(layer.module, hidden) if layer.reads_live_weights else None
        if key != self._key:
            self.forget()
            self._key = key
        self._repeats += 1
        if key is None or self._repeats <= EAGER_STEPS:
            return layer.project(hidden, turns)
        if self._graph is None:
            self._graph = _capture(layer, hidden, turns)
        graph, inputs, outputs = self._graph
        inputs[0].copy_(hidden)
        inputs[1].copy_(turns.entries)
        graph.replay()
        return outputs

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the model captures anew."""
        return Replay, ()


def _key(module: Any, hidden: Tensor) -> list[object] | None:
    """All that a graph depends on, or None if a replay would skip a hook, an adapter or an offloaded weight."""
    device = hidden.device
    if device.type != "cuda" or hidden.shape[0] > MOST_TOKENS or torch.is_autocast_enabled("cuda"):
        return None
    if raw_stream(device.index):  # only the default stream orders all uses of the buffers
        return None
    key: list[object] = [hidden.shape, hidden.dtype]
    return key if _add_weights(module, key) else None


def _add_weights(module: Any, key: list[object]) -> bool:
    """Whether it and its parts are plain."""
    for weight in module._parameters.values():
        if weight is not None:
            if type(weight) is not nn.Parameter or not weight.is_cuda:
                return False
            key.append(weight.data_ptr())
    for name, part in module._modules.items():
        if part is None or name in NOT_REPLAYED:
            continue
        stock = name in REPLACED or type(part) in (nn.Linear, nn.LayerNorm) or is_stock_norm(part)
        if not stock or has_hooks(part) or rewired(part) or not _add_weights(part, key):
            return False
    return True


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _capture(layer: AttentionLayer, hidden: Tensor, turns: Rotations) -> _Graph:
    graph, side, main = torch.cuda.CUDAGraph(), _capture_stream(hidden.device), torch.cuda.current_stream(hidden.device)
    with _capturing, torch.inference_mode(False), torch.no_grad(), torch.cuda.device(hidden.device):
        inputs = [hidden.clone(), turns.entries.clone()]
        arguments = inputs[0], turns.over(inputs[1])
        side.wait_stream(main)
        with torch.cuda.stream(side):
            layer.project(*arguments)  # cuBLAS sets itself up for this stream
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                outputs = layer.project(*arguments)
            finally:
                graph.capture_end()
        main.wait_stream(side)
    return _Graph(graph, inputs, outputs)
