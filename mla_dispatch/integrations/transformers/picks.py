"""Shows a layer's picks to hooks as stock's indexers give them, and takes back what the hooks make of them.

Ours are positions [T, K] among the tokens that are not padding. Stock's are [sequences, columns, K], and count the
columns of the attention mask or, in DeepSeek-V4, compressed entries.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.modules import module as torch_modules

from mla_dispatch.errors import InputError
from mla_dispatch.inputs.staging import send
from mla_dispatch.integrations.transformers.families import GLM_NEXT, V4, parameters
from mla_dispatch.integrations.transformers.layer import AttentionLayer


class Picks:
    def __init__(self, layer: AttentionLayer) -> None:
        self._layer = layer
        self._spec = layer.plan.spec
        self._family = layer.module.family
        self._stored = layer.step.stored()
        self._real = self._send(np.flatnonzero(layer.step.new))

    def as_stock(self, positions: Tensor) -> Tensor:
        picks = self._as_stock(positions)
        self._layer.step.shown = picks.clone(), positions
        return picks

    def as_ours(self, picks: object) -> Tensor:
        """Picks that no hook has changed keep their order, and so the bits of their attention."""
        shown, positions = self._layer.step.shown
        if isinstance(picks, Tensor) and torch.equal(picks.to(shown.device), shown):
            return positions.to(self._layer.device)
        return self._as_ours(picks)

    def _as_stock(self, positions: Tensor) -> Tensor:
        spec, new, columns = self._spec, self._layer.step.new, self._stored.shape[1]
        picks = positions.new_full((new.size, positions.shape[1]), -1, dtype=torch.int64)
        picks = picks.index_copy_(0, self._real, positions.long()).unflatten(0, new.shape)
        if self._family == V4:
            return picks[..., : columns // spec.index_ratio]
        if self._family == GLM_NEXT:
            picks = picks[..., : spec.topk + spec.index_ratio - 1]
        elif "position_ids" in parameters(self._family.stock("Indexer")):
            # Before 5.26 there is no -1: a short row goes on with columns that its mask hides.
            picks = picks[..., :columns]
            picks = picks.where(picks >= 0, torch.arange(picks.shape[2], device=picks.device))
        column_of = self._send(np.argsort(~self._stored, axis=1, kind="stable"))
        return column_of.gather(1, picks.clamp(min=0).flatten(1)).view_as(picks).where(picks >= 0, -1).int()

    def _as_ours(self, picks: object) -> Tensor:
        """As under stock's mask, a pick counts once, and not at all if it is padding or lies ahead."""
        step, width = self._layer.step, self._spec.slot_width
        if not isinstance(picks, Tensor) or picks.dim() != 3 or picks.shape[:2] != step.new.shape:
            found = list(picks.shape) if isinstance(picks, Tensor) else type(picks).__name__
            raise InputError(f"a hook must leave the picks as [{', '.join(map(str, step.new.shape))}, k], got {found}")
        picks, seen = picks.to(self._layer.device, torch.int64), step.positions() + 1
        if self._family == V4:
            seen = seen // self._spec.index_ratio
        else:
            position_of = pad(self._send(np.where(self._stored, self._stored.cumsum(1) - 1, -1)), (1, 1), value=-1)
            picks = position_of.gather(1, (picks + 1).clamp(0, position_of.shape[1] - 1).flatten(1)).view_as(picks)
        picks = picks.where(picks < self._send(seen)[..., None], -1).clamp(min=-1).flatten(0, 1)[self._real]
        picks = pad(picks, (0, 1), value=-1).sort(descending=True).values
        picks[:, 1:].masked_fill_(picks.diff() == 0, -1)
        picks = picks.sort(descending=True).values
        if picks.shape[1] > width + 1 and bool((picks[:, width] >= 0).any()):
            raise InputError(f"a hook gave a token more picks than the {width} planned; raise the indexer's index_topk")
        return picks[:, :width]

    def _send(self, values: np.ndarray) -> Tensor:
        return send(values, torch.int64, self._layer.device)


def through_hooks(indexer: Any, picks: Tensor, hidden: Tensor, query_latent: Tensor) -> Any:
    """Runs its forward hooks, which get the first two of its arguments."""
    args = hidden, query_latent
    kwargs = dict(zip(parameters(type(indexer)), args, strict=False))
    for hook in list(torch_modules._global_forward_pre_hooks.values()):
        if hook(indexer, args) is not None:
            raise InputError("a global pre-hook changed an indexer's arguments, which a patched model cannot follow")
    with_kwargs = {*torch_modules._global_forward_hooks_with_kwargs, *indexer._forward_hooks_with_kwargs}
    for handle, hook in [*torch_modules._global_forward_hooks.items(), *indexer._forward_hooks.items()]:
        inputs = (args, kwargs) if handle in with_kwargs else (args,)
        changed = hook(indexer, *inputs, picks)
        picks = picks if changed is None else changed
    return picks
