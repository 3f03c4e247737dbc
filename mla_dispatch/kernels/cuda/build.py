"""Compiles a kernel with NVRTC. Needs no GPU."""

import functools
import hashlib
from contextlib import suppress
from dataclasses import dataclass
from importlib import resources
from typing import Any

from cuda.bindings import nvrtc

from mla_dispatch.errors import NoKernelError
from mla_dispatch.state import state_directory

HEADERS = sorted(file.name for file in resources.files(__package__).iterdir() if file.name.endswith(".cuh"))
CHECKSUM_BYTES = 32


@dataclass(frozen=True)
class Program:
    """The kernel `name`, from `name`.cu, with everything that is fixed when it is compiled."""

    name: str
    threads: int
    shared_bytes: int
    defines: tuple[tuple[str, int], ...]
    architecture_specific: bool = False
    largest_cluster: int = 1


def _source(name: str) -> bytes:
    return (resources.files(__package__) / name).read_bytes()


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise NoKernelError(f"NVRTC failed with {status.name}; set MLA_DISPATCH_DISABLE=cuda to do without it")
    return values[0] if len(values) == 1 else values


def _options(program: Program, sm: int) -> list[bytes]:
    defines = (*program.defines, ("SHARED_BYTES", program.shared_bytes))
    target = f"sm_{sm}{'a' if program.architecture_specific else ''}"
    options = [
        f"-arch={target}",
        "-std=c++17",
        "-default-device",
        *(f"-D{name}={int(value)}" for name, value in defines),
    ]
    return [option.encode() for option in options]


def compile_program(program: Program, sm: int) -> bytes:
    file, options = f"{program.name}.cu", _options(program, sm)
    headers, names = [_source(name) for name in HEADERS], [name.encode() for name in HEADERS]
    handle = _checked(nvrtc.nvrtcCreateProgram(_source(file), file.encode(), len(HEADERS), headers, names))
    try:
        if nvrtc.nvrtcCompileProgram(handle, len(options), options)[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(handle)))
            _checked(nvrtc.nvrtcGetProgramLog(handle, log))
            raise NoKernelError(f"NVRTC cannot compile {file} for SM{sm}: {log[:-1].decode(errors='replace')}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(handle)))
        _checked(nvrtc.nvrtcGetCUBIN(handle, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


@functools.cache
def cached_cubin(program: Program, sm: int) -> bytes:
    """As `compile_program`, through a cache on disk that may be missing, damaged or read-only."""
    sources = [_source(name) for name in (f"{program.name}.cu", *HEADERS)]
    key = hashlib.sha256(repr((sources, _options(program, sm), _checked(nvrtc.nvrtcVersion()))).encode())
    path = state_directory() / "cubins" / f"{program.name}-{key.hexdigest()[:32]}"
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[CHECKSUM_BYTES:]).digest() == stored[:CHECKSUM_BYTES]:
            return stored[CHECKSUM_BYTES:]
    cubin = compile_program(program, sm)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(cubin).digest() + cubin)
    return cubin
