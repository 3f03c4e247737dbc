"""Pools groups of tokens into one row, as DeepSeek-V4's compressors and GLM-5.3-Flash's indexer do.

A group may span several chunks and passes, so each sequence's latest inputs are kept in a ring.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mla_dispatch.inputs.staging import send
from mla_dispatch.integrations.transformers.cache import REWIND, PagedLayer
from mla_dispatch.integrations.transformers.step import Chunk


class Groups(NamedTuple):
    """Those that a chunk completes."""

    last: Tensor  # [groups]: the tokens that complete them
    starts: Tensor  # [groups]: the positions of their first tokens
    members: Tensor  # [groups, span], among the rows of the rings followed by the chunk's tokens


class Pooling(NamedTuple):
    name: str
    ratio: int
    overlaps: bool  # the first half of each input counts for the next group, and the second half for its own

    @property
    def span(self) -> int:
        return self.ratio * (1 + self.overlaps)

    def groups(self, chunk: Chunk, sequences: int, device: torch.device) -> Groups | None:
        return chunk.once(("groups", self.ratio, self.span), lambda: self._groups(chunk, sequences, device))

    def advance(self, layer: PagedLayer, sequences: int, chunk: Chunk, states: Tensor, bias: Tensor) -> Tensor | None:
        """A row for each completed group. `states` is [T, values then gates], and `bias` adds to a group's gates."""
        size, device = self.span + REWIND, states.device
        ring = layer.ungrouped.get(self.name)
        if ring is None or (ring.device, ring.dtype) != (device, states.dtype):
            with torch.inference_mode(False):
                ring = states.new_zeros((sequences, size, states.shape[1])) if ring is None else ring.to(states)
            layer.ungrouped[self.name] = ring
        rows, groups = ring.view(sequences * size, -1), self.groups(chunk, sequences, device)
        pooled = None if groups is None else self._pool(torch.cat([rows, states])[groups.members], groups, bias)
        kept, places = chunk.once(("ring", size), lambda: _latest(chunk, size, device))
        rows.index_copy_(0, places, states[kept])
        return pooled

    def _groups(self, chunk: Chunk, sequences: int, device: torch.device) -> Groups | None:
        last = np.flatnonzero((chunk.positions + 1) % self.ratio == 0)
        if not len(last):
            return None
        size, rows, back = self.span + REWIND, chunk.rows[last, None], np.arange(1 - self.span, 1)
        tokens, positions = last[:, None] + back, chunk.positions[last, None] + back
        here = tokens >= np.searchsorted(chunk.rows, rows)
        members = np.where(here, sequences * size + tokens, rows * size + positions % size)
        return Groups(*(send(part, torch.int64, device) for part in (last, positions[:, -self.ratio], members)))

    def _pool(self, members: Tensor, groups: Groups, bias: Tensor) -> Tensor:
        values, gates = members.float().unflatten(1, (-1, self.ratio)).chunk(2, -1)
        gates = gates + bias
        if self.overlaps:
            gates[:, 0].masked_fill_((groups.starts == 0)[:, None, None], -torch.inf)
            half = values.shape[-1] // 2
            values, gates = (torch.cat([part[:, 0, :, :half], part[:, 1, :, half:]], 1) for part in (values, gates))
        else:
            values, gates = values[:, 0], gates[:, 0]
        return (values * gates.softmax(1)).sum(1).to(members.dtype)


def _latest(chunk: Chunk, size: int, device: torch.device) -> tuple[slice | Tensor, Tensor]:
    """The tokens that stay in the rings, and their rows there."""
    ends = np.searchsorted(chunk.rows, chunk.rows, side="right")
    kept = np.flatnonzero(ends - np.arange(len(ends)) <= size)
    places = send((chunk.rows * size + chunk.positions % size)[kept], torch.int64, device)
    return slice(None) if len(kept) == len(ends) else send(kept, torch.int64, device), places
