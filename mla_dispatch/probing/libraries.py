"""Finds each backend's library, and what it really offers. Launches nothing and builds nothing."""

import contextlib
import importlib
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from mla_dispatch.probing import signatures
from mla_dispatch.probing.environment import READ_FROM_SOURCE, Library
from mla_dispatch.probing.installed import Installation, locate
from mla_dispatch.probing.known_libraries import COPIES, Build, Copy, UnsupportedError

# How an import fails when all that it lacks is a machine with CUDA.
LACKS_CUDA = re.compile(r"lib(cu\w+|nvrtc|c10_cuda|torch_cuda)\.so[.\d]*: cannot open shared object file")

# A second import of a half-loaded extension fails differently, or aborts.
_failed_imports: dict[Installation, BaseException] = {}


def probe_copy(copy: Copy) -> Library:
    facts: dict[str, Any] = {"backend": copy.backend, "module": copy.module}
    try:
        installation = locate(copy.module)
        if installation is None:
            return Library(**facts, status="absent")
        facts["distribution"], facts["version"] = installation.distribution(copy.distributions)
        build = _open(copy, installation)
        facts["symbols"] = build.symbols
        if facts["version"] is None and isinstance(stated := getattr(build.module, "__version__", None), str):
            facts["version"] = stated
        features = (*copy.features(build), *([READ_FROM_SOURCE] if build.module is None else []))
    except UnsupportedError as error:
        return Library(**facts, status="unsupported", error=str(error))
    except (Exception, SystemExit) as error:
        text, fix = _describe(error), None
        if copy.diagnose:
            text, fix = copy.diagnose(facts.get("version"), text)
        return Library(**facts, status="broken", error=text, fix=fix)
    return Library(**facts, status="ok", features=features)


def probe_libraries(
    skip: frozenset[str] = frozenset(), probe: Callable[[Copy], Library] = probe_copy
) -> tuple[Library, ...]:
    """Every copy of every library. Backends in `skip` are left out, and never imported."""
    found = [(copy, probe(copy)) for copy in COPIES if copy.backend not in skip]
    return tuple(library for copy, library in found if not (copy.vendored and library.status == "absent"))


def _open(copy: Copy, installation: Installation) -> Build:
    compiled = bool(copy.extension and installation.files(copy.extension))
    if not compiled and _builds_on_import(installation):
        raise ImportError("its extension is not built, and importing it would start the build")
    if compiled and copy.vendored and copy.module not in sys.modules:
        build = _read(copy, installation)
        if build and any(build.symbols.values()):  # pybind's signatures are not in the source
            return build
    try:
        module = _import(installation)
    except Exception as error:
        if compiled and _only_lacks_cuda(error) and (build := _read(copy, installation)):
            return build
        raise
    return Build(installation, module, signatures.from_module(module, copy.symbols))


def _read(copy: Copy, installation: Installation) -> Build | None:
    symbols = signatures.from_source(installation.files(*copy.sources), copy.symbols)
    return Build(installation, None, symbols) if symbols else None


def _import(installation: Installation) -> ModuleType:
    if installation in _failed_imports:
        raise _failed_imports[installation]
    try:
        with contextlib.redirect_stdout(sys.stderr):  # some print, and stdout may be carrying JSON
            return importlib.import_module(installation.module)
    except (Exception, SystemExit) as error:
        _failed_imports[installation] = error
        raise


def _builds_on_import(installation: Installation) -> bool:
    return any(b"Building _C module" in file.read_bytes() for file in installation.files("__init__.py"))


def _only_lacks_cuda(error: BaseException) -> bool:
    """Where there is a GPU, the same error means a build for another CUDA, which is broken."""
    return bool(LACKS_CUDA.search(_describe(error))) and not torch.cuda.device_count()


def _describe(error: BaseException) -> str:
    text = " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")
    return f"{text} ({_describe(error.__cause__)})" if error.__cause__ else text
