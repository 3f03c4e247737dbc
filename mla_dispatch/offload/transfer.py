"""Moves pages between the caches and the pool, through one staging buffer on the device.

Every copy runs on one side stream, so the pool and the buffer are reused in the order of the calls, and
the host never touches their bytes. Events order that stream against the caller's; the host waits for nothing.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from mla_dispatch.offload.packing import TorchPacker, TritonPacker
from mla_dispatch.offload.pool import Pool


class Transfer:
    def __init__(self, device: torch.device, capacity_bytes: int, staging_bytes: int, use_triton: bool) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._packer_class = TritonPacker if use_triton else TorchPacker
        self._packer = TorchPacker(())
        with torch.inference_mode(False), self._side_stream():
            self._pool = Pool(capacity_bytes, pinned=self._stream is not None)
            self._staging = torch.empty(staging_bytes, dtype=torch.uint8, device=device)
        self.staging_bytes = staging_bytes

    def warm_up(self, parts: Sequence[Tensor]) -> None:
        """Compiles and loads the kernels, by sending a spare page through the still empty pool."""
        self.store(parts, [0], [0])
        self.load(parts, [0], [0])

    def store(self, parts: Sequence[Tensor], pages: list[int], records: list[int]) -> None:
        with self._side_stream() as caller:
            pack = self._packer_for(parts).mover(parts, pages, pack=True)
            for first, staged in self._pieces(len(pages)):
                pack(staged, first)
                if first + len(staged) == len(pages):
                    self._release(caller)  # the pages have been read; the last piece leaves in the background
                for offset, run in _runs(records, first, staged):
                    self._pool.write(offset, run)

    def load(self, parts: Sequence[Tensor], pages: list[int], records: list[int]) -> None:
        with self._side_stream() as caller:
            unpack = self._packer_for(parts).mover(parts, pages, pack=False)
            for first, staged in self._pieces(len(pages)):
                for offset, run in _runs(records, first, staged):
                    self._pool.read(offset, run)
                unpack(staged, first)
            self._release(caller)

    def _packer_for(self, parts: Sequence[Tensor]) -> TorchPacker:
        if not self._packer.serves(parts):
            if self._stream is not None:
                for part in parts:  # whenever it is freed, it keeps its memory until our copies are done
                    part.record_stream(self._stream)
            self._packer = self._packer_class(parts)
        return self._packer

    def _pieces(self, count: int) -> Iterator[tuple[int, Tensor]]:
        """(first page, staging rows) for each bufferful. The short one is first, so a full one ends a store."""
        record_bytes = self._packer.record_bytes
        rows = len(self._staging) // record_bytes
        staged = self._staging[: rows * record_bytes].view(rows, record_bytes)
        if short := count % rows:
            yield 0, staged[:short]
        for first in range(short, count, rows):
            yield first, staged

    @contextmanager
    def _side_stream(self) -> Iterator[torch.cuda.Stream | None]:
        """Continues on the side stream, after the work that the caller has queued. Yields the caller's stream."""
        if self._stream is None:
            yield None
            return
        caller = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self._stream):
                yield caller
        except BaseException:
            self._release(caller)
            raise

    def _release(self, caller: torch.cuda.Stream | None) -> None:
        """What the caller queues from now on runs after what the side stream has been given so far."""
        if caller is not None and self._stream is not None:
            caller.wait_stream(self._stream)


def _runs(records: list[int], first: int, staged: Tensor) -> Iterator[tuple[int, Tensor]]:
    """(pool offset, staged bytes) for each run of neighbouring records, which one copy can move."""
    count, record_bytes = staged.shape
    start = 0
    for end in range(1, count + 1):
        if end == count or records[first + end] != records[first + end - 1] + 1:
            yield records[first + start] * record_bytes, staged[start:end].view(-1)
            start = end
