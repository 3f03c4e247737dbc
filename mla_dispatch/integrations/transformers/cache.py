"""Paged latent caches, as the layers of a transformers DynamicCache.

Each sequence owns a run of pages, the same run in every layer, so one block table and one selection serve them
all. Padding is not stored: a sequence's tokens lie side by side, and the ledger says which columns they came from.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicCache

import mla_dispatch as md
from mla_dispatch.errors import InputError


class Ledger:
    """What the layers of one cache hold. Lives on the host."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.record(np.zeros((0, 0), dtype=bool))
        self.pages_each = 0

    def record(self, stored: np.ndarray, lengths: np.ndarray | None = None) -> None:
        self.stored = stored  # bool [sequences, columns]: False is padding
        self.lengths = stored.sum(1) if lengths is None else lengths

    @property
    def columns(self) -> int:
        return self.stored.shape[1]


class PagedLayer(CacheLayerMixin):
    """`kv` and `index` are [sequences, pages, page_size, row]. Only the first layer of a cache edits the ledger."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    kv: Tensor | None
    index: Tensor | None
    _pool: md.Cache | None

    def __init__(self, ledger: Ledger, first: bool) -> None:
        super().__init__()
        self.ledger = ledger
        self._first = first
        self._layout: tuple[str, str, int] | None = None
        self._hold(None, None)

    def reserve(self, plan: md.Plan, sequences: int, pages_each: int, with_index: bool) -> md.Cache:
        """This layer's pages as `plan` takes them, grown to `pages_each` for every sequence."""
        kv = self.kv
        if kv is not None and self._layout != (plan.cache_format, plan.index_format, plan.page_size):
            raise InputError("past_key_values was filled under other options of patch; start a new cache")
        if kv is None or kv.shape[:2] != (sequences, pages_each) or kv.device != plan.device:
            self._resize(plan, sequences, pages_each, with_index)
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
        self._layout = plan.cache_format, plan.index_format, plan.page_size
        self._hold(kv, index, pool)

    def _hold(self, kv: Tensor | None, index: Tensor | None, pool: md.Cache | None = None) -> None:
        self.kv, self.index, self._pool = kv, index, pool
        self.is_initialized = kv is not None

    def _regroup(self, pick: Callable[[Tensor], Tensor]) -> None:
        if self.kv is None:
            return
        if self._first:
            rows = pick(torch.arange(len(self.ledger.stored))).numpy()
            self.ledger.record(self.ledger.stored[rows], self.ledger.lengths[rows])
        with torch.inference_mode(False):
            self._hold(pick(self.kv), None if self.index is None else pick(self.index))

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
        self._hold(None, None)

    def __getstate__(self) -> dict[str, Any]:
        """A copy wraps its own tensors."""
        return {**vars(self), "_pool": None}

    def get_seq_length(self) -> int:
        return self.ledger.columns

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.ledger.columns + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def update(self, *states: Any, **options: Any) -> NoReturn:
        raise InputError("past_key_values was filled by a patched model, and this one is not; start a new cache")

    lazy_initialization = update


def adopt(cache: Any, num_layers: int) -> Ledger:
    """The cache's ledger. An empty DynamicCache is given paged layers in place, so its owner sees it fill."""
    if not isinstance(cache, DynamicCache) or cache.offloading:
        kind = f"{'an offloading ' * getattr(cache, 'offloading', False)}{type(cache).__name__}"
        raise InputError(
            f"a patched model keeps its pages in a plain DynamicCache, got {kind}; "
            "leave past_key_values and cache_implementation unset"
        )
    if cache.get_seq_length():
        if not isinstance(cache.layers[0], PagedLayer):
            raise InputError(
                "past_key_values holds the expanded keys of a model that is not patched; start a new cache"
            )
        if len(cache.layers) < num_layers:
            raise InputError(f"past_key_values has {len(cache.layers)} layers, and the model has {num_layers}")
        return cache.layers[0].ledger
    ledger = Ledger()
    cache.layers = [PagedLayer(ledger, first=number == 0) for number in range(num_layers)]
    cache.layer_class_to_replicate = None
    return ledger
