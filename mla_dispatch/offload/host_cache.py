"""Parks token prefixes in host memory, every layer's MLA and indexer pages together."""

import array
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.errors import CaptureError, ConfigError, InputError, require_positive_int
from mla_dispatch.formats.base import PADDED_ROPE_DIM
from mla_dispatch.inputs.cache import Cache
from mla_dispatch.offload.packing import page_bytes
from mla_dispatch.offload.prefix_index import PrefixIndex, page_keys
from mla_dispatch.offload.transfer import Transfer
from mla_dispatch.runtime.executor import may_use_triton
from mla_dispatch.runtime.plan import Plan

SPAN_GROWTH = 4

Integers = Sequence[int] | np.ndarray | Tensor
PageSizes = tuple[int, int]  # bytes in one page of a layer's kv and index; 0 for a part that it lacks


@dataclass(frozen=True)
class HostCacheStats:
    hits: int  # loads that restored something
    misses: int  # loads that restored nothing
    hit_tokens: int
    stored_tokens: int  # held now
    capacity_tokens: int
    evictions: int  # chunks, whole or partial
    evicted_tokens: int


class HostCache:
    """A least-recently-used pool of prefixes in pinned host memory. docs/host-cache.md describes it.

    Calls behave like kernels on the current CUDA stream: they return at once, see what was queued before
    them, and what is queued after them may read or overwrite the pages.
    """

    def __init__(
        self,
        plan: Plan,
        num_layers: int,
        capacity_bytes: int = 8 << 30,
        chunk_tokens: int = 256,
        *,
        staging_bytes: int = 64 << 20,
    ) -> None:
        if not isinstance(plan, Plan):
            raise ConfigError(f"plan must come from md.plan, got {type(plan).__name__}")
        require_positive_int("num_layers", num_layers)
        require_positive_int("capacity_bytes", capacity_bytes)
        require_positive_int("chunk_tokens", chunk_tokens)
        require_positive_int("staging_bytes", staging_bytes)
        if chunk_tokens % plan.page_size:
            raise ConfigError(f"chunk_tokens must be a multiple of the page size, {plan.page_size}, got {chunk_tokens}")
        self._device = plan.device
        self._page_size = _tokens_in_a_page(plan)
        self._num_layers = num_layers
        self._capacity_bytes = capacity_bytes
        self._chunk_pages = ceil_div(chunk_tokens, self._page_size)
        self._lock = threading.Lock()
        self._hits = self._misses = self._hit_tokens = 0
        self._layout: list[PageSizes] | None = None  # which parts the layers have; the first store settles it
        self._arbitrary_layers: set[int] = set()  # those whose stored scales may not be powers of two

        spare = plan.allocate_cache(1)
        self._geometry = spare.geometry
        record_bytes = num_layers * sum(_page_sizes(spare))
        self._check_capacity(record_bytes)
        row_padding = 0 if plan.spec.rope_dim else 2 * PADDED_ROPE_DIM
        largest_record = record_bytes + num_layers * plan.page_size * row_padding
        staging_bytes = max(min(staging_bytes, capacity_bytes), largest_record)
        use_triton = plan.device.type == "cuda" and may_use_triton(plan._decision)
        self._transfer = Transfer(plan.device, capacity_bytes, staging_bytes, use_triton)
        self._staged_pages = staging_bytes // record_bytes
        self._transfer.warm_up(_parts([spare]))
        self._index = PrefixIndex(capacity_bytes // record_bytes, self._chunk_pages)

    @property
    def stats(self) -> HostCacheStats:
        with self._lock:
            return HostCacheStats(
                hits=self._hits,
                misses=self._misses,
                hit_tokens=self._hit_tokens,
                stored_tokens=len(self._index) * self._page_size,
                capacity_tokens=self._index.capacity * self._page_size,
                evictions=self._index.evicted_chunks,
                evicted_tokens=self._index.evicted_pages * self._page_size,
            )

    def store(self, token_ids: Integers, caches: Sequence[Cache], pages: Integers, *, namespace: str = "") -> int:
        """Copies out the whole pages that are not held yet. Returns how many leading tokens are held now."""
        count, hashes = self._hash(token_ids, namespace)
        with self._lock:
            layout, numbers = self._check(caches, pages, 0, count)
            if self._layout is None and count:
                self._settle(layout)
            keys, missing = self._index.split(islice(hashes, self._index.capacity))
            self._index.touch(keys)  # first, or making room could evict the start of this very prefix
            for fresh in self._spans(missing):
                self._arbitrary_layers.update(i for i, cache in enumerate(caches) if cache.scales == "arbitrary")
                held, records = len(keys), self._index.make_room(len(fresh))
                keys += fresh
                self._transfer.store(_parts(caches), numbers[held : len(keys)], records)
                self._index.add(keys, held)
        return len(keys) * self._page_size

    def load(
        self, token_ids: Integers, caches: Sequence[Cache], pages: Integers, *, namespace: str = "", skip: int = 0
    ) -> int:
        """Restores the longest held prefix into the leading `pages`. Returns its length in tokens.

        The device holds the first `skip` tokens already. Their pages are left alone, and they count in the result.
        """
        count, hashes = self._hash(token_ids, namespace)
        first = self._skipped_pages(skip, count)
        with self._lock:
            _, numbers = self._check(caches, pages, first, count)
            self._check_scales(caches)
            keys, _ = self._index.split(islice(hashes, first))
            for fresh in self._spans(hashes) if len(keys) == first else ():
                if records := self._index.match(fresh):
                    self._transfer.load(_parts(caches), numbers[len(keys) : len(keys) + len(records)], records)
                    keys += fresh[: len(records)]
                if len(records) < len(fresh):
                    break
            self._index.touch(keys)
            restored = max(len(keys) - first, 0) * self._page_size
            self._hits += bool(restored)
            self._misses += not restored
            self._hit_tokens += restored
        return first * self._page_size + restored

    def lookup(self, token_ids: Integers, *, namespace: str = "") -> int:
        """What `load` would return. It copies nothing and does not count as a use."""
        _, hashes = self._hash(token_ids, namespace)
        with self._lock:
            return len(self._index.match(hashes)) * self._page_size

    def clear(self) -> None:
        """Forgets every prefix, as is needed when the weights change. The pool and the counters stay."""
        with self._lock:
            self._index.clear()
            self._arbitrary_layers.clear()

    def _skipped_pages(self, skip: int, count: int) -> int:
        size = self._page_size
        if (
            isinstance(skip, bool)
            or not isinstance(skip, int | np.integer)
            or skip % size
            or not 0 <= skip <= count * size
        ):
            raise InputError(f"skip must be whole pages of {size} tokens, from 0 to {count * size}, got {skip!r:.40}")
        return int(skip) // size

    def _check_capacity(self, record_bytes: int) -> None:
        if self._capacity_bytes < record_bytes:
            raise ConfigError(
                f"capacity_bytes must hold at least one page of all {self._num_layers} layers, "
                f"{record_bytes:,} bytes, got {self._capacity_bytes:,}"
            )

    def _settle(self, layout: list[PageSizes]) -> None:
        record_bytes = sum(map(sum, layout))
        self._check_capacity(record_bytes)
        self._index = PrefixIndex(self._capacity_bytes // record_bytes, self._chunk_pages)
        self._staged_pages = self._transfer.staging_bytes // record_bytes
        self._layout = layout

    def _spans(self, hashes: Iterator[bytes]) -> Iterator[list[bytes]]:
        """One bufferful of keys, then more and more, so that each span is hashed while the last is being copied."""
        size = self._staged_pages
        while span := list(islice(hashes, size)):
            yield span
            size *= SPAN_GROWTH

    def _hash(self, token_ids: Integers, namespace: str) -> tuple[int, Iterator[bytes]]:
        """The number of whole pages, and their keys, which are computed as they are asked for."""
        if not isinstance(namespace, str):
            raise InputError(f"namespace must be a string, got {type(namespace).__name__}")
        tokens = _integers("token_ids", token_ids)
        return len(tokens) // self._page_size, page_keys(tokens, self._page_size, namespace)

    def _check(
        self, caches: Sequence[Cache], pages: Integers, first: int, count: int
    ) -> tuple[list[PageSizes], list[int]]:
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise CaptureError("a graph cannot replay HostCache's lookups; store and load outside the capture")
        layout = self._check_caches(caches)
        return layout, _check_pages(pages, first, count, min(cache.num_pages for cache in caches))

    def _check_caches(self, caches: Sequence[Cache]) -> list[PageSizes]:
        if not isinstance(caches, Sequence) or len(caches) != self._num_layers:
            got = len(caches) if isinstance(caches, Sequence) else f"a {type(caches).__name__}"
            raise InputError(f"caches must be a list of {self._num_layers} caches, one for each layer, got {got}")
        layout = []
        for layer, cache in enumerate(caches):
            if not isinstance(cache, Cache):
                raise InputError(
                    f"caches[{layer}] must come from allocate_cache or wrap_cache, got {type(cache).__name__}"
                )
            if cache.geometry != self._geometry:
                raise InputError(f"caches[{layer}] must be {self._geometry}, as the plan is, got {cache.geometry}")
            layout.append(_page_sizes(cache))
            if self._layout is not None and layout[layer] != self._layout[layer]:
                raise InputError(
                    f"caches[{layer}] must have {_describe(self._layout[layer])}, as in the first store, "
                    f"got {_describe(layout[layer])}; a layer's caches move together"
                )
        return layout

    def _check_scales(self, caches: Sequence[Cache]) -> None:
        for layer in self._arbitrary_layers:
            if caches[layer].scales == "pow2":
                raise InputError(
                    f"caches[{layer}] is declared to hold power-of-two scales, and that layer was stored from a cache "
                    "with arbitrary ones; wrap the source with scales='pow2' if that is true, or the target without"
                )


def _tokens_in_a_page(plan: Plan) -> int:
    """Of a request, so with those that other ranks hold of the same stretch."""
    problem, spec = plan._decision.problem, plan.spec
    if spec.window or problem.tokens_per_row > 1:
        raise ConfigError(
            f"HostCache cannot keep a model with window={spec.window} and index_ratio={spec.index_ratio}, "
            "such as DeepSeek-V4: to resume a prefix takes each layer's window and the compressors' unfinished "
            "groups, which are not in its pages. Prefill it again, or use your engine's own prefix cache"
        )
    share = problem.share
    if plan.page_size % share.span:
        raise ConfigError(
            f"HostCache needs every rank's page to end at the same token, so page_size ({plan.page_size}) must be a "
            f"multiple of interleave ({share.span})"
        )
    return plan.page_size // share.span * share.period


def _parts(caches: Sequence[Cache]) -> list[Tensor]:
    return [part for cache in caches for part in (cache.kv, cache.index) if part is not None]


def _page_sizes(cache: Cache) -> PageSizes:
    return 0 if cache.kv is None else page_bytes(cache.kv), 0 if cache.index is None else page_bytes(cache.index)


def _describe(sizes: PageSizes) -> str:
    parts = zip(("kv", "index"), sizes, strict=True)
    return " and ".join(f"{name} pages of {size:,} bytes" if size else f"no {name}" for name, size in parts)


def _check_pages(pages: Integers, first: int, count: int, num_pages: int) -> list[int]:
    numbers = _integers("pages", pages)[:count].tolist()
    if len(numbers) < count:
        raise InputError(f"pages must name the {count} whole pages that token_ids fills, got {len(numbers)}")
    moved = numbers[first:]
    if moved and not 0 <= min(moved) <= max(moved) < num_pages:
        raise InputError(f"pages must lie in 0..{num_pages - 1}, got {min(moved)}..{max(moved)}")
    if len(set(moved).difference(numbers[:first])) < len(moved):
        raise InputError("pages names a page twice; each position of a request has its own")
    return numbers


def _integers(name: str, values: Integers) -> np.ndarray:
    expected = f"{name} must be a flat list, array or tensor of integers"
    if isinstance(values, str | bytes | bytearray) or not isinstance(values, Sequence | np.ndarray | Tensor):
        raise InputError(f"{expected}, got {type(values).__name__}")
    try:
        if isinstance(values, Sequence):  # faster than numpy at this, and it refuses floats
            return np.frombuffer(array.array("q", values), dtype=np.int64)
        given = values.numpy(force=True) if isinstance(values, Tensor) else values
    except (TypeError, OverflowError) as error:
        raise InputError(f"{expected}: {error}") from None
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise InputError(f"{expected}, got {list(given.shape)} {given.dtype}")
    return given.astype(np.int64, copy=False)
