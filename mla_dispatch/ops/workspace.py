"""The device memory that a plan holds."""

import threading

import torch

from mla_dispatch.errors import CaptureError
from mla_dispatch.streams import capture_id, raw_stream


class Workspace:
    """Buffers that are made at plan time and never move, so a captured graph may point into them.

    Use them inside `with workspace:`, which orders each use after the last, across threads and streams.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._buffers: dict[tuple[str, int], torch.Tensor] = {}
        self._lock = threading.RLock()
        self._stream: torch.cuda.Stream | None = None  # of the last use that ran
        self._raw_stream: int | None = None  # the same, unless a capture has used another since
        self._captured: dict[int, torch.cuda.Stream] = {}  # capture -> the stream of its last use

    @property
    def nbytes(self) -> int:
        return sum(len(buffer) for buffer in self._buffers.values())

    def hold(self, name: str, nbytes: int) -> torch.Tensor:
        """A uint8 buffer, zeroed once. Asking again, or for less, gives the same one."""
        for (held, size), buffer in self._buffers.items():
            if held == name and size > nbytes:
                return buffer[:nbytes]
        if (name, nbytes) not in self._buffers:
            with self, torch.inference_mode(False):
                self._buffers[name, nbytes] = torch.zeros(nbytes, dtype=torch.uint8, device=self.device)
        return self._buffers[name, nbytes]

    def __enter__(self) -> None:
        self._lock.acquire()
        index = self.device.index
        if index is not None and raw_stream(index) != self._raw_stream:
            try:
                self._follow_stream()
            except BaseException:
                self._lock.release()
                raise

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def _follow_stream(self) -> None:
        stream, last = torch.cuda.current_stream(self.device), self._stream
        capture = capture_id(stream.cuda_stream)
        if capture is not None:  # nothing runs now, and a replay is the caller's to order against other uses
            self._order_in(capture, stream)
            return
        if last is not None and last != stream:
            if capture_id(last.cuda_stream) is not None:
                raise CaptureError(
                    "the stream that last ran this plan is being captured, so this call cannot be ordered after that "
                    "work; call once the capture has ended, or give each thread a plan of its own"
                )
            stream.wait_stream(last)
        for buffer in self._buffers.values():
            buffer.record_stream(stream)
        self._stream, self._raw_stream = stream, stream.cuda_stream

    def _order_in(self, capture: int, stream: torch.cuda.Stream) -> None:
        """Branches of one graph would run side by side."""
        self._captured = {key: held for key, held in self._captured.items() if capture_id(held.cuda_stream) == key}
        # Uses on the usual stream take the quick way, and leave no entry.
        for earlier in {self._captured.get(capture), self._stream} - {stream}:
            if earlier is not None and capture_id(earlier.cuda_stream) == capture:
                stream.wait_stream(earlier)
        self._captured[capture], self._raw_stream = stream, None
