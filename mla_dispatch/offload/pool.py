"""A fixed amount of host memory, addressed as one run of bytes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mla_dispatch.arithmetic import round_up
from mla_dispatch.errors import ConfigError

GRANULE = 1 << 16


class Pool:
    """torch rounds each pinned allocation up to a power of two, so the pool is a sum of powers of two."""

    def __init__(self, nbytes: int, pinned: bool) -> None:
        total = round_up(nbytes, GRANULE)
        sizes = [1 << bit for bit in reversed(range(total.bit_length())) if total >> bit & 1]
        try:
            self._segments = [torch.empty(size, dtype=torch.uint8, pin_memory=pinned) for size in sizes]
        except (RuntimeError, TypeError) as error:  # TypeError: a size past int64
            cause = str(error).splitlines()[0]
            raise ConfigError(
                f"cannot reserve {nbytes:,} bytes of host memory; lower capacity_bytes ({cause})"
            ) from error

    def read(self, offset: int, target: Tensor) -> None:
        for stored, piece in self._beside(offset, target):
            piece.copy_(stored, non_blocking=True)

    def write(self, offset: int, source: Tensor) -> None:
        for stored, piece in self._beside(offset, source):
            stored.copy_(piece, non_blocking=True)

    def _beside(self, offset: int, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The pool's bytes from `offset` on, paired with those of `flat`, one segment at a time."""
        size = flat.shape[0]
        for segment in self._segments:
            start, end = max(offset, 0), min(offset + size, segment.shape[0])
            if start < end:
                yield segment[start:end], flat[start - offset : end - offset]
            offset -= segment.shape[0]
            if offset + size <= 0:
                return
