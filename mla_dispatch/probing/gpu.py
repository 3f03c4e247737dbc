"""Reads a device's properties."""

import torch

from mla_dispatch.errors import ConfigError
from mla_dispatch.probing.environment import Gpu


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """The CPU, or a CUDA device with its index spelled out. None is the current GPU if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        resolved = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}") from error
    if resolved.type == "cpu":
        return torch.device("cpu")
    if resolved.type != "cuda":
        raise ConfigError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}")
    if not torch.cuda.is_available():
        raise ConfigError(f"device is {device!r}, but torch sees no CUDA GPU; use device='cpu'")
    index = torch.cuda.current_device() if resolved.index is None else resolved.index
    if index >= torch.cuda.device_count():
        raise ConfigError(f"device is {device!r}, but torch sees {torch.cuda.device_count()} GPU(s)")
    return torch.device("cuda", index)


def read_gpu(index: int) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    return Gpu(
        name=properties.name,
        sm=10 * properties.major + properties.minor,
        sm_count=properties.multi_processor_count,
        shared_memory=properties.shared_memory_per_block_optin,
        memory=properties.total_memory,
        index=index,
        uuid=str(properties.uuid),
    )
