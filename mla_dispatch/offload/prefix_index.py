"""Which token prefixes the pool holds, in which records, and which go next. It touches no tensor."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np


def page_keys(tokens: np.ndarray, page_size: int, namespace: str) -> Iterator[bytes]:
    """For each whole page of int64 `tokens`, the SHA-256 of the namespace and every token up to the page's end."""
    # Hashed first to a fixed length, so that no namespace can pass for another one followed by tokens.
    running = hashlib.sha256(hashlib.sha256(namespace.encode(errors="surrogatepass")).digest())
    data, step = np.ascontiguousarray(tokens).view(np.uint8).data, page_size * tokens.itemsize
    for end in range(step, len(data) + 1, step):
        running.update(data[end - step : end])
        yield running.digest()


class _Page(NamedTuple):
    record: int
    starts_chunk: bool


class PrefixIndex:
    """Every page has its own key, so a chunk counts as stored only as far as it really is.

    A prefix is always marked as used from its end to its start. The oldest page therefore has no stored
    continuation, and eviction never leaves a page that cannot be reached.
    """

    def __init__(self, records: int, chunk_pages: int) -> None:
        self.capacity = records
        self.evicted_chunks = 0
        self.evicted_pages = 0
        self._chunk_pages = chunk_pages
        self._pages: OrderedDict[bytes, _Page] = OrderedDict()  # oldest first
        self._free = list(range(records))
        self._last_use = [0] * records
        self._clock = 0

    def __len__(self) -> int:
        return len(self._pages)

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The records of the leading keys that are stored."""
        records = []
        for key in keys:
            page = self._pages.get(key)
            if page is None:
                break
            records.append(page.record)
        return records

    def split(self, keys: Iterator[bytes]) -> tuple[list[bytes], Iterator[bytes]]:
        """The leading keys that are stored, and the rest, still unread."""
        stored: list[bytes] = []
        for key in keys:
            if key not in self._pages:
                return stored, chain([key], keys)
            stored.append(key)
        return stored, keys

    def touch(self, keys: Sequence[bytes]) -> None:
        """Marks a stored prefix as the most recently used."""
        self._clock += 1
        for key in reversed(keys):
            self._pages.move_to_end(key)
            self._last_use[self._pages[key].record] = self._clock

    def make_room(self, count: int) -> list[int]:
        """The records that the next `add` of `count` pages will take, lowest first so that they form runs."""
        while len(self._free) < count:
            self._evict_chunk()
        self._free.sort()
        return self._free[:count]

    def add(self, keys: Sequence[bytes], first_new: int) -> None:
        """Extends the stored prefix `keys[:first_new]` to all of `keys`."""
        for position, record in zip(range(first_new, len(keys)), self._free, strict=False):
            self._pages[keys[position]] = _Page(record, position % self._chunk_pages == 0)
        del self._free[: len(keys) - first_new]
        self.touch(keys)

    def clear(self) -> None:
        self._pages.clear()
        self._free = list(range(self.capacity))

    def _evict_chunk(self) -> None:
        """Drops the oldest chunk, less any leading pages of it that another prefix has used since."""
        self.evicted_chunks += 1
        while True:
            _, page = self._pages.popitem(last=False)
            self._free.append(page.record)
            self.evicted_pages += 1
            if page.starts_chunk:
                return
            next_oldest = next(iter(self._pages.values()))
            if self._last_use[next_oldest.record] != self._last_use[page.record]:
                return
