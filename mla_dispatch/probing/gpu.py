"""Finds the device, and reads its properties."""

import functools
import os
from typing import Any

import torch

from mla_dispatch.errors import ConfigError
from mla_dispatch.probing.driver import Driver, find_card, read_driver
from mla_dispatch.probing.environment import Gpu


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """The CPU, or a CUDA device with its index spelled out. None is the current GPU if there is one."""
    if device is None:
        device = "cuda" if _has_cuda() else "cpu"
    expected = f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}"
    try:
        resolved = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(expected) from error
    if resolved.type == "cpu":
        return torch.device("cpu")
    if resolved.type != "cuda":
        raise ConfigError(expected)
    if not _has_cuda():
        raise ConfigError(
            f"device is {device!r}, but torch sees no CUDA GPU: {why_no_gpu(read_driver())}. device='cpu' needs none"
        )
    try:
        current = torch.cuda.current_device()
    except RuntimeError as error:  # as in a child that was forked after its parent used CUDA
        raise ConfigError(f"device is {device!r}, but CUDA does not start in this process: {error}") from error
    index = current if resolved.index is None else resolved.index
    if not 0 <= index < torch.cuda.device_count():
        raise ConfigError(f"device is {device!r}, but torch sees {torch.cuda.device_count()} GPU(s)")
    return torch.device("cuda", index)


def _has_cuda() -> bool:
    # ROCm builds answer to torch.cuda too, and gfx90a would pass for SM90.
    return not torch.version.hip and torch.cuda.is_available()


def why_no_gpu(driver: Driver) -> str:
    runtime, visible = torch.version.cuda, os.environ.get("CUDA_VISIBLE_DEVICES")
    if runtime is None:
        return f"torch {torch.__version__} is not a CUDA build; install one that is"
    if driver.cuda is None:
        return f"no NVIDIA driver answers ({driver.error}); install one, or start the container with its GPUs"
    if not driver.gpu_count:
        return f"driver {driver.version} finds no GPU"
    if int(driver.cuda.partition(".")[0]) < int(runtime.partition(".")[0]):
        return (
            f"torch is built for CUDA {runtime}, and driver {driver.version} runs up to {driver.cuda}; "
            f"upgrade the driver, or install a torch built for CUDA {driver.cuda}"
        )
    if visible is not None:
        return f"CUDA_VISIBLE_DEVICES={visible!r} names none of the driver's {driver.gpu_count} GPU(s)"
    return f"the driver has {driver.gpu_count} GPU(s) that CUDA cannot open; see nvidia-smi"


@functools.cache
def read_gpu(index: int) -> Gpu:
    """Sizes come from CUDA, which alone knows a MIG instance's share. Starts no context on the device."""
    properties: Any = torch.cuda.get_device_properties(index)  # torch's stubs lack some fields
    uuid = str(properties.uuid).removeprefix("GPU-").removeprefix("MIG-")
    card = find_card(uuid)
    return Gpu(
        name=properties.name,
        sm=10 * properties.major + properties.minor,
        sm_count=properties.multi_processor_count,
        shared_memory=properties.shared_memory_per_block_optin,
        memory=properties.total_memory,
        index=index,
        uuid=uuid,
        nvml_index=card.index,
        mig=card.mig or " MIG " in properties.name,
    )
