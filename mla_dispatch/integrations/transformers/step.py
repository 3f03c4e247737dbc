"""One forward pass: where its tokens go, worked out once on the host for all layers."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import mla_dispatch as md
from mla_dispatch.inputs.staging import send
from mla_dispatch.integrations.transformers.cache import Ledger
from mla_dispatch.integrations.transformers.plans import Plans
from mla_dispatch.integrations.transformers.rotation import Rotations

SPARE_SHARE = 8  # a cache grows to an eighth more than it needs, so that copying stays linear in its length


class Chunk(NamedTuple):
    span: slice  # among the tokens that are not padding
    source: slice | Tensor  # among all tokens
    slots: Tensor
    batch: md.Batch


class Placement(NamedTuple):
    """A step on one device."""

    plan: md.Plan
    pages_each: int
    chunks: list[Chunk]


class Step:
    """Reaches each layer in the place of its attention mask."""

    def __init__(self, plans: Plans, ledger: Ledger, new: np.ndarray) -> None:
        """`new` is bool [sequences, columns], False for padding."""
        self._plans = plans
        self._ledger = ledger
        self._new = new
        self._counts = new.sum(1)
        self._past = ledger.lengths if ledger.columns else np.zeros_like(self._counts)
        self._lengths = self._past + self._counts
        self._placements: dict[torch.device, Placement] = {}
        self._pages_each = ledger.pages_each
        self.tokens = int(self._counts.sum())
        self.padded = self.tokens < new.size
        self.rotations: dict[tuple[torch.device, torch.dtype], Rotations] = {}

    def on(self, device: torch.device) -> Placement:
        if device not in self._placements:
            self._placements[device] = self._place(device)
        return self._placements[device]

    def finish(self) -> None:
        """Only now do the new tokens count, so a pass that fails leaves the cache as it was."""
        ledger = self._ledger
        ledger.record(np.hstack([ledger.stored, self._new]) if ledger.columns else self._new, self._lengths)
        ledger.pages_each = self._pages_each

    def _place(self, device: torch.device) -> Placement:
        longest = max(1, int(self._lengths.max()))
        plan = self._plans.on(device, longest)
        needed = -(-longest // plan.page_size)
        if needed > self._pages_each:
            self._pages_each = needed + needed // SPARE_SHARE

        ends = np.cumsum(self._counts)
        rows = np.repeat(np.arange(len(ends)), self._counts)
        positions = np.arange(self.tokens) + (self._lengths - ends)[rows]
        slots = rows * (self._pages_each * plan.page_size) + positions
        sources = np.flatnonzero(self._new)
        chunks = []
        for first in range(0, self.tokens, plan.max_tokens):
            span = slice(first, min(first + plan.max_tokens, self.tokens))
            source = send(sources[span], torch.int64, device) if self.padded else span
            batch = self._batch(plan, rows[span], positions[span])
            chunks.append(Chunk(span, source, send(slots[span], torch.int32, device), batch))
        return Placement(plan, self._pages_each, chunks)

    def _batch(self, plan: md.Plan, rows: np.ndarray, positions: np.ndarray) -> md.Batch:
        first, counts = int(rows[0]), np.bincount(rows - rows[0])
        lengths = np.where(counts, positions[np.cumsum(counts) - 1] + 1, 0)
        width = -(-int(lengths.max()) // plan.page_size)
        pages = np.arange(first, first + len(counts))[:, None] * self._pages_each + np.arange(width)
        table = send(pages, torch.int32, plan.device)
        seq_lens = send(lengths, torch.int32, plan.device)
        if (counts == 1).all():
            return md.Batch.decode(table, seq_lens)
        return md.Batch.ragged(table, seq_lens, counts.tolist())
