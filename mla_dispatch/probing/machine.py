"""Puts the probes together."""

import functools
import platform
import sys
from collections.abc import Callable

import torch

from mla_dispatch.probing.cards import routed
from mla_dispatch.probing.compilers import find_nvcc, find_ptxas, limit_to_ptxas, release_of
from mla_dispatch.probing.driver import Driver, read_driver
from mla_dispatch.probing.environment import PINNING_PACKAGES, Environment, Library, Toolchain
from mla_dispatch.probing.gpu import read_gpu, resolve_device, why_no_gpu
from mla_dispatch.probing.installed import distributions
from mla_dispatch.probing.known_libraries import Copy
from mla_dispatch.probing.libraries import probe_copy, probe_libraries
from mla_dispatch.probing.verdicts import load_verdicts

_driver = functools.cache(read_driver)


def probe(device: torch.device | str | int | None = None) -> Environment:
    """The device, the toolchain, the installed libraries and the verdicts that were stored for them."""
    environment = probe_without(resolve_device(device), frozenset())
    return with_idle_gpus_noted(environment) if device is None else environment


def probe_without(
    device: torch.device, backends: frozenset[str], probe: Callable[[Copy], Library] = probe_copy
) -> Environment:
    """As `probe`, without importing the libraries of `backends`."""
    gpu = routed(read_gpu(device.index)) if device.type == "cuda" else None
    libraries = probe_libraries(backends, probe)
    environment = Environment(
        gpu=gpu,
        gpus=tuple(map(read_gpu, range(torch.cuda.device_count()))) if gpu else (),
        toolchain=_toolchain(_driver(), gpu.real_sm if gpu else None),
        libraries=tuple(limit_to_ptxas(library, gpu.real_sm) for library in libraries) if gpu else libraries,
        packages=dict(reversed(distributions("|".join(PINNING_PACKAGES).replace("-", "_"), sys.path))),
    )
    return environment.with_verdicts(*load_verdicts(environment))


def with_idle_gpus_noted(environment: Environment) -> Environment:
    """For a probe that wanted a GPU and got the CPU: says why, if the machine seems meant to have one."""
    driver = _driver()
    if environment.gpu or not (driver.gpu_count or torch.version.cuda):
        return environment
    return environment.model_copy(update={"notes": (f"torch sees no GPU: {why_no_gpu(driver)}",)})


def _toolchain(driver: Driver, sm: int | None) -> Toolchain:
    return Toolchain(
        python=platform.python_version(),
        torch=str(torch.__version__),
        torch_cuda=torch.version.cuda,
        driver=driver.version,
        driver_cuda=driver.cuda,
        nvcc=release_of(find_nvcc()),
        ptxas=release_of(find_ptxas(sm)[0]),
    )
