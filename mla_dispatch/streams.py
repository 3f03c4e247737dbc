"""The current device and stream. torch's public calls for them cost microseconds, which every launch would pay."""

import torch


def current_device() -> int:
    return torch._C._cuda_getDevice()


def raw_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
