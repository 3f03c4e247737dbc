"""Paged latent caches, as the layers of a transformers DynamicCache.

Each sequence owns a run of pages, the same run in every layer, so one block table and one selection serve them
all. Padding is not stored: a sequence's tokens lie side by side, and the ledger says which columns they came from.
"""

from collections.abc import Callable, Collection
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicCache

import mla_dispatch as md
from mla_dispatch.errors import InputError

REWIND = 64  # how many tokens can be taken back from a layer that keeps only its latest ones


class Ledger:
    """What the layers of one cache hold. Lives on the host."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.record(np.zeros((0, 0), dtype=bool))
        self.capacity = 0  # tokens of each sequence
        self.furthest = self.lengths  # that each has ever been, counting cropped tokens and failed passes

    def record(self, stored: np.ndarray, lengths: np.ndarray | None = None) -> None:
        self.stored = stored  # bool [sequences, columns]: False is padding
        self.lengths = stored.sum(1) if lengths is None else lengths

    @property
    def columns(self) -> int:
        return self.stored.shape[1]


class Pages:
    """A pool, whose `kv` and `index` are [sequences, pages, page_size, row]."""

    def __init__(self) -> None:
        self.kv: Tensor | None = None
        self.index: Tensor | None = None
        self._layout: tuple[object, ...] = ()
        self._stride = 0  # of a page, which a format may pad
        self._pool: md.Cache | None = None

    def reserve(self, plan: md.Plan, sequences: int, pages_each: int, with_index: bool, ring: int = 0) -> md.Cache:
        """The pages as `plan` takes them, grown to `pages_each` a sequence. A `ring` wraps after so many tokens."""
        kv, layout = self.kv, (plan.cache_format, plan.index_format, plan.page_size, ring)
        if kv is not None and self._layout != layout:
            raise InputError("past_key_values was filled under other options of patch; start a new cache")
        if kv is None or (*kv.shape[:2], kv.stride(1), kv.device) != (sequences, pages_each, self._stride, plan.device):
            self._resize(plan, sequences, pages_each, with_index)
            self._layout = layout
        if self._pool is None:
            parts = [None if part is None else part.flatten(0, 1) for part in (self.kv, self.index)]
            self._pool = plan.wrap_cache(parts[0], parts[1], scales="pow2")
        return self._pool

    def _resize(self, plan: md.Plan, sequences: int, pages_each: int, with_index: bool) -> None:
        with torch.inference_mode(False):  # a later call may continue the cache outside inference mode
            pool = plan.allocate_cache(sequences * pages_each, index=with_index)
            kv, index = (None if p is None else p.unflatten(0, (sequences, pages_each)) for p in (pool.kv, pool.index))
        for old, new in ((self.kv, kv), (self.index, index)):
            if old is not None and new is not None:
                kept = min(old.shape[1], pages_each)
                new[:, :kept] = old[:, :kept]
        assert kv is not None
        self.kv, self.index, self._pool, self._stride = kv, index, pool, kv.stride(1)

    def regroup(self, pick: Callable[[Tensor], Tensor]) -> None:
        self.kv, self.index = (None if part is None else pick(part) for part in (self.kv, self.index))
        self._pool = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy wraps its own tensors."""
        return {**vars(self), "_pool": None}


class PagedLayer(CacheLayerMixin):
    """Only the first of a cache's paged layers edits the ledger."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, ledger: Ledger, first: bool) -> None:
        super().__init__()
        self.ledger = ledger
        self._first = first
        self._empty()

    @property
    def kv(self) -> Tensor | None:
        return self.pages.kv

    @property
    def index(self) -> Tensor | None:
        return self.pages.index

    def _empty(self) -> None:
        self.pages, self.window = Pages(), Pages()
        self.ungrouped: dict[str, Tensor] = {}  # [sequences, tokens, width]: the latest inputs of each pooling
        self.is_initialized = False

    def _regroup(self, pick: Callable[[Tensor], Tensor]) -> None:
        if not self.is_initialized:
            return
        if self._first:
            ledger = self.ledger
            rows = pick(torch.arange(len(ledger.stored))).numpy()
            ledger.record(ledger.stored[rows], ledger.lengths[rows])
            ledger.furthest = ledger.furthest[rows]
        with torch.inference_mode(False):
            self.pages.regroup(pick)
            self.window.regroup(pick)
            self.ungrouped = {name: pick(states) for name, states in self.ungrouped.items()}

    def batch_select_indices(self, indices: Any) -> None:
        rows = torch.as_tensor(indices)
        self._regroup(lambda part: part[rows.to(part.device)])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._regroup(lambda part: part.index_select(0, beam_idx.to(part.device)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._regroup(lambda part: part.repeat_interleave(repeats, dim=0))

    def crop(self, tokens_to_remove: int) -> None:
        """As in transformers: a negative count is removed, and a positive one is kept."""
        if self._first and tokens_to_remove:
            self.ledger.record(self.ledger.stored[:, : int(tokens_to_remove)])

    def reset(self) -> None:
        self.ledger.clear()
        self._empty()

    def get_seq_length(self) -> int:
        return self.ledger.columns

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.ledger.columns + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def update(self, *states: Any, **options: Any) -> NoReturn:
        raise InputError("past_key_values was filled by a patched model, and this one is not; start a new cache")

    lazy_initialization = update


def adopt(cache: Any, config: Any, paged: Collection[int]) -> Ledger:
    """The cache's ledger. An empty DynamicCache is given paged layers in place, so its owner sees it fill."""
    if not isinstance(cache, DynamicCache) or cache.offloading:
        kind = f"{'an offloading ' * getattr(cache, 'offloading', False)}{type(cache).__name__}"
        raise InputError(
            f"a patched model keeps its pages in a plain DynamicCache, got {kind}; "
            "leave past_key_values and cache_implementation unset"
        )
    first, count = min(paged), config.num_hidden_layers
    if cache.get_seq_length():
        if len(cache.layers) < count:
            raise InputError(f"past_key_values has {len(cache.layers)} layers, and the model has {count}")
        if not isinstance(cache.layers[first], PagedLayer):
            raise InputError(
                "past_key_values holds the expanded keys of a model that is not patched; start a new cache"
            )
        return cache.layers[first].ledger
    ledger, stock = Ledger(), cache.layers
    if len(paged) < count and len(stock) < count:  # the linear layers keep their own state
        stock = DynamicCache(config=config).layers
    cache.layers = [PagedLayer(ledger, n == first) if n in paged else stock[n] for n in range(count)]
    cache.layer_class_to_replicate = None
    return ledger
