"""Puts the probes together."""

import platform

import torch

from mla_dispatch.probing.environment import Environment, Toolchain
from mla_dispatch.probing.gpu import read_gpu, resolve_device
from mla_dispatch.probing.libraries import probe_libraries


def probe(device: torch.device | str | int | None = None) -> Environment:
    """The device, the toolchain and the installed libraries."""
    return probe_without(resolve_device(device), frozenset())


def probe_without(device: torch.device, backends: frozenset[str]) -> Environment:
    """As `probe`, without importing the libraries of `backends`."""
    return Environment(
        gpu=read_gpu(device.index) if device.type == "cuda" else None,
        toolchain=Toolchain(
            python=platform.python_version(), torch=str(torch.__version__), torch_cuda=torch.version.cuda
        ),
        libraries=probe_libraries(backends),
    )
