"""Compiles a kernel with NVRTC. Needs no GPU."""

import functools
import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from mla_dispatch.errors import ConfigError, NoKernelError
from mla_dispatch.kernels.cuda.layout import Layout
from mla_dispatch.state import state_directory, switch

ROOT = Path(__file__).parent
CHECKSUM_BYTES = 32


@dataclass(frozen=True)
class Program:
    """A kernel with everything that is fixed when it is compiled."""

    source: str  # "folder/name.cu", which defines the kernel `name`
    arguments: str  # see layout.py
    threads: int
    shared_bytes: int
    defines: tuple[tuple[str, int], ...] = ()
    largest_cluster: int = 1
    harmless_spill_bytes: int = 0  # of registers that may go to memory without slowing it

    @property
    def kernel(self) -> str:
        return Path(self.source).stem

    @property
    def name(self) -> str:
        return "-".join([self.kernel, *(f"{name.lower()}={int(value)}" for name, value in self.defines)])


class Target(NamedTuple):
    sm: int  # whose instructions the source may use
    real_sm: int  # what it is compiled for; the two differ under MLA_DISPATCH_ROUTE_AS


class Compiled(NamedTuple):
    cubin: bytes
    ptx: bytes
    log: bytes  # with ptxas's count of registers and spills, unless the driver's own cache served the build


def _sources(program: Program) -> tuple[bytes, dict[bytes, bytes]]:
    """The kernel's file, and the headers by the names that include them."""
    headers = {file.relative_to(ROOT).as_posix().encode(): file.read_bytes() for file in sorted(ROOT.glob("*/*.cuh"))}
    return (ROOT / program.source).read_bytes() + Layout(program.arguments).checks(program.kernel).encode(), headers


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise NoKernelError(f"NVRTC failed with {status.name}; set MLA_DISPATCH_DISABLE=cuda to do without it")
    return values[0] if len(values) == 1 else values


def _options(program: Program, target: Target) -> list[bytes]:
    defines = (*program.defines, ("SHARED_BYTES", program.shared_bytes), ("SM", target.sm))
    options = [
        f"-arch=sm_{target.real_sm}{'a' if program.source.startswith('sm') else ''}",
        "-std=c++17",
        "-default-device",
        "--ptxas-options=-v",
        *["-lineinfo"] * switch("MLA_DISPATCH_LINE_INFO", False),
        *(f"-D{name}={int(value)}" for name, value in defines),
    ]
    return [option.encode() for option in options]


def _output(handle: Any, kind: str) -> bytes:
    output = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{kind}Size")(handle)))
    _checked(getattr(nvrtc, f"nvrtcGet{kind}")(handle, output))
    return bytes(output if kind == "CUBIN" else output.rstrip(b"\0"))


def compile_program(program: Program, target: Target, *more_options: bytes) -> Compiled:
    (source, headers), options = _sources(program), [*_options(program, target), *more_options]
    name = program.source.encode()
    handle = _checked(nvrtc.nvrtcCreateProgram(source, name, len(headers), [*headers.values()], [*headers]))
    try:
        if nvrtc.nvrtcCompileProgram(handle, len(options), options)[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _output(handle, "ProgramLog").decode(errors="replace")
            raise NoKernelError(f"NVRTC cannot compile {program.source} for SM{target.sm}: {log}")
        return Compiled(*(_output(handle, kind) for kind in ("CUBIN", "PTX", "ProgramLog")))
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def compile_afresh(program: Program, target: Target) -> Compiled:
    """Past the driver's own cache, which NVRTC uses from 12.9 on, so that the log is complete."""
    return compile_program(program, target, *[b"-no-cache"] * (tuple(_checked(nvrtc.nvrtcVersion())) >= (12, 9)))


def _dump(program: Program, target: Target, folder: Path) -> bytes:
    compiled = compile_afresh(program, target)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for suffix, content in compiled._asdict().items():
            (folder / f"{program.name}-sm{target.sm}.{suffix}").write_bytes(content)
    except OSError as error:
        raise ConfigError(f"MLA_DISPATCH_DUMP_DIR must name a folder that can be written: {error}") from error
    return compiled.cubin


@functools.cache
def cached_cubin(program: Program, target: Target) -> bytes:
    """Through a cache on disk that may be missing, damaged or read-only."""
    if folder := os.environ.get("MLA_DISPATCH_DUMP_DIR"):
        return _dump(program, target, Path(os.path.expanduser(folder)))
    key = hashlib.sha256(repr((_sources(program), _options(program, target), _checked(nvrtc.nvrtcVersion()))).encode())
    path = state_directory() / "cubins" / f"{program.kernel}-{key.hexdigest()[:32]}"
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[CHECKSUM_BYTES:]).digest() == stored[:CHECKSUM_BYTES]:
            return stored[CHECKSUM_BYTES:]
    cubin = compile_program(program, target).cubin
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(cubin).digest() + cubin)
    return cubin
