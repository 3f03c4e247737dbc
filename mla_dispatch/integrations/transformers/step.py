"""One forward pass: where its tokens go, worked out once on the host for all layers."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

import mla_dispatch as md
from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.errors import InputError
from mla_dispatch.inputs.staging import send
from mla_dispatch.integrations.transformers.cache import REWIND, Ledger
from mla_dispatch.integrations.transformers.plans import Plans
from mla_dispatch.integrations.transformers.survey import Layer

Made = TypeVar("Made")

SPARE_SHARE = 8  # a cache grows to an eighth more than it needs, so that copying stays linear in its length


class Paging(NamedTuple):
    """Of one pool. A sequence that outgrows its pages starts again at the first, which is how a window is kept."""

    ratio: int  # tokens for each row
    page_size: int
    pages_each: int


class Shared:
    """Keeps what the first layer to need it has made, for the others."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]


class Chunk(Shared):
    """As many of a step's tokens as a plan takes at once."""

    def __init__(self, span: slice, source: slice | Tensor, rows: np.ndarray, positions: np.ndarray) -> None:
        super().__init__()
        self.span = span  # among the tokens that are not padding
        self.source = source  # among all tokens
        self.rows = rows  # each token's sequence
        self.positions = positions

    def batch(self, plan: md.Plan, paging: Paging) -> md.Batch:
        return self.once(("batch", paging), lambda: self._batch(paging, plan.device))

    def new_slots(self, plan: md.Plan, paging: Paging) -> Tensor:
        return self.once(("slots", paging), lambda: plan.new_slots(self.batch(plan, paging), ratio=paging.ratio))

    def _batch(self, paging: Paging, device: torch.device) -> md.Batch:
        first, counts = int(self.rows[0]), np.bincount(self.rows - self.rows[0])
        lengths = np.where(counts, self.positions[np.cumsum(counts) - 1] + 1, 0)
        columns = np.arange(ceil_div(int(lengths.max()), paging.ratio * paging.page_size)) % paging.pages_each
        table = send(np.arange(first, first + len(counts))[:, None] * paging.pages_each + columns, torch.int32, device)
        seq_lens = send(lengths, torch.int32, device)
        if (counts == 1).all():
            return md.Batch.decode(table, seq_lens)
        return md.Batch.ragged(table, seq_lens, counts.tolist())


class Step(Shared):
    """Reaches each layer in the place of its attention mask."""

    def __init__(self, plans: Plans, layers: dict[int, Layer], cache: Any, ledger: Ledger, new: np.ndarray) -> None:
        """`new` is bool [sequences, columns], False for padding."""
        super().__init__()
        self._plans = plans
        self._ledger = ledger
        self._counts = new.sum(1)
        self._past = ledger.lengths if ledger.columns else np.zeros_like(self._counts)
        self._lengths = self._past + self._counts
        self._capacity = ledger.capacity
        self.layers = layers
        self.cache = cache
        self.new = new
        self.longest = max(1, int(self._lengths.max()))
        self.tokens = int(self._counts.sum())
        self.padded = self.tokens < new.size
        self.selection: Tensor | None = None  # the slots that the latest indexer picked, if a later layer shares them
        self.shown: tuple[Tensor, ...] = ()  # under hooks: its picks as stock has them, and as positions

        furthest = ledger.furthest if ledger.columns else self._past
        forgetful = any(layer.spec.window or layer.spec.index_groups for layer in layers.values())
        if forgetful and (furthest - self._past).max() > REWIND:
            raise InputError(
                f"more than {REWIND} tokens were cropped from past_key_values or lost in a failed pass, and this model "
                "keeps only its latest ones; start a new cache"
            )
        ledger.furthest = np.maximum(furthest, self._lengths)

    def plan(self, number: int, device: torch.device) -> md.Plan:
        return self._plans.on(device, self.layers[number].spec, self.longest)

    def paging(self, plan: md.Plan, ratio: int = 1, ring: int = 0) -> Paging:
        page_size = plan.page_size
        if self.longest > self._capacity:
            needed = ceil_div(self.longest, page_size)
            self._capacity = (needed + needed // SPARE_SHARE) * page_size
        tokens = min(self._capacity, ring) if ring else self._capacity
        return Paging(ratio, page_size, ceil_div(tokens, ratio * page_size))

    def chunks(self, plan: md.Plan) -> list[Chunk]:
        return self.once(("chunks", plan.device), lambda: self._split(plan.max_tokens, plan.device))

    def positions(self) -> np.ndarray:
        """[sequences, columns]: how many tokens of its sequence come before each."""
        return self._past[:, None] + self.new.cumsum(1) - self.new

    def stored(self) -> np.ndarray:
        """bool [sequences, all columns], with this step's."""
        return np.hstack([self._ledger.stored, self.new]) if self._ledger.columns else self.new

    def finish(self) -> None:
        """Only now do the new tokens count, so a pass that fails leaves the cache as it was."""
        self._ledger.record(self.stored(), self._lengths)
        self._ledger.capacity = self._capacity

    def _split(self, size: int, device: torch.device) -> list[Chunk]:
        sources = np.flatnonzero(self.new)
        rows, positions = sources // self.new.shape[1], self.positions().ravel()[sources]
        spans = [slice(first, min(first + size, self.tokens)) for first in range(0, self.tokens, size)]
        return [
            Chunk(span, send(sources[span], torch.int64, device) if self.padded else span, rows[span], positions[span])
            for span in spans
        ]
