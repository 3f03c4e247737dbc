"""Finds our kernels' host modules by looking in their folders."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType

from mla_dispatch.errors import NoKernelError
from mla_dispatch.kernels.variant import Variant
from mla_dispatch.probing.environment import Gpu

ROOT = Path(__file__).parent
OUR_BACKENDS = ("cuda", "triton")


def _host_files() -> dict[str, Path]:
    cuda = {f"cuda.{source.stem}": source.with_suffix(".py") for source in sorted(ROOT.glob("cuda/*/*.cu"))}
    return cuda | {f"triton.{file.stem}": file for file in sorted(ROOT.glob("triton/[!_]*.py"))}


def host_module(kernel: str) -> ModuleType:
    """Of a kernel as the matrix names it."""
    if (file := _host_files().get(kernel)) is None:
        raise NoKernelError(f"this version has no kernel {kernel!r}; correct the matrix, or update mla-dispatch")
    return import_module(".".join([__package__, *file.relative_to(ROOT).with_suffix("").parts]))


def variants(gpu: Gpu) -> Iterator[tuple[str, Variant]]:
    """Every form of every kernel that this GPU can select. A folder smNN serves that architecture alone."""
    for kernel, file in _host_files().items():
        if file.parent.name.startswith("sm") and file.parent.name != f"sm{gpu.sm}":
            continue
        if hasattr(module := host_module(kernel), "variants"):
            yield from ((kernel, variant) for variant in module.variants(gpu))
