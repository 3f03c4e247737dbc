"""Asks NVML about the driver. Unlike CUDA, it leaves the process free to fork."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Driver:
    version: str | None = None
    cuda: str | None = None  # the newest CUDA that it runs
    gpu_count: int = 0  # whatever CUDA_VISIBLE_DEVICES says
    error: str | None = None


@dataclass(frozen=True)
class Card:
    """The physical GPU behind a CUDA device."""

    index: int | None = None
    mig: bool = False


@contextmanager
def _nvml() -> Iterator[Any]:
    import pynvml

    pynvml.nvmlInit()  # counted, so this leaves an engine's own session open
    try:
        yield pynvml
    finally:
        pynvml.nvmlShutdown()


def read_driver() -> Driver:
    try:
        with _nvml() as nvml:
            version, cuda = nvml.nvmlSystemGetDriverVersion(), nvml.nvmlSystemGetCudaDriverVersion()
            return Driver(str(version), f"{cuda // 1000}.{cuda % 1000 // 10}", nvml.nvmlDeviceGetCount())
    except Exception as error:  # no driver, a driver that differs from its library, or no nvidia-ml-py
        return Driver(error=str(error))


def find_card(uuid: str) -> Card:
    """By UUID, since NVML orders GPUs its own way and ignores CUDA_VISIBLE_DEVICES."""
    with suppress(Exception), _nvml() as nvml:
        with suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
            return Card(nvml.nvmlDeviceGetIndex(handle), _is_partitioned(nvml, handle))
        instance = nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
        return Card(nvml.nvmlDeviceGetIndex(nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance)), mig=True)
    return Card()


def _is_partitioned(nvml: Any, handle: Any) -> bool:
    """Some drivers give a MIG instance its parent's UUID."""
    with suppress(nvml.NVMLError):  # raised by GPUs that have no MIG
        return bool(nvml.nvmlDeviceGetMigMode(handle)[0])
    return False
