"""The current device and stream. torch's public calls for them cost microseconds, which every launch would pay."""

import ctypes
import functools
from typing import Any

import torch


def current_device() -> int:
    return torch._C._cuda_getDevice()


def raw_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def capture_id(stream: int) -> int | None:
    """Of the capture that `stream` is part of, from any thread. None if there is none."""
    status, capture = ctypes.c_int(), ctypes.c_uint64()
    failed = _capture_query()(ctypes.c_void_p(stream), ctypes.byref(status), ctypes.byref(capture), None, None, None)
    return None if failed or not status.value else capture.value


@functools.cache
def _capture_query() -> Any:
    return ctypes.CDLL("libcuda.so.1").cuStreamGetCaptureInfo_v2
