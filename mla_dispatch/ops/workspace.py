"""The device memory that a plan holds."""

import threading

import torch

from mla_dispatch.streams import raw_stream


class Workspace:
    """Buffers that are made at plan time and never move, so a captured graph may point into them.

    Use them inside `with workspace:`, which orders each use after the last, across threads and streams.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[tuple[str, int], torch.Tensor] = {}
        self._lock = threading.RLock()
        self._stream: torch.cuda.Stream | None = None
        self._raw_stream: int | None = None

    @property
    def nbytes(self) -> int:
        return sum(len(buffer) for buffer in self._buffers.values())

    def hold(self, name: str, nbytes: int) -> torch.Tensor:
        """A uint8 buffer, zeroed once. Asking again gives the same one."""
        if (name, nbytes) not in self._buffers:
            with self, torch.inference_mode(False):
                self._buffers[name, nbytes] = torch.zeros(nbytes, dtype=torch.uint8, device=self._device)
        return self._buffers[name, nbytes]

    def __enter__(self) -> None:
        self._lock.acquire()
        index = self._device.index
        if index is not None and raw_stream(index) != self._raw_stream:
            try:
                self._follow_stream()
            except BaseException:
                self._lock.release()
                raise

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def _follow_stream(self) -> None:
        if torch.cuda.is_current_stream_capturing():  # nothing runs now, and a replay is the caller's to order
            return
        stream = torch.cuda.current_stream(self._device)
        if self._stream is not None:
            stream.wait_stream(self._stream)
        for buffer in self._buffers.values():
            buffer.record_stream(stream)
        self._stream, self._raw_stream = stream, stream.cuda_stream
