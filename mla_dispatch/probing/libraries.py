"""Finds each backend's library, and what it really offers."""

import functools
import importlib.metadata
import os

from mla_dispatch.probing.environment import Library


def _installed(backend: str, module: str, distribution: str, features: tuple[str, ...] = ()) -> Library:
    try:
        importlib.import_module(module)
        version = importlib.metadata.version(distribution)
    except ModuleNotFoundError:
        return Library(backend=backend, module=module, status="absent")
    except Exception as error:
        return Library(backend=backend, module=module, status="broken", error=repr(error))
    return Library(
        backend=backend,
        module=module,
        status="ok",
        distribution=distribution,
        version=version,
        features=features,
    )


@functools.cache
def probe_libraries(skip: frozenset[str] = frozenset()) -> tuple[Library, ...]:
    """Every copy of every library. Backends in `skip` are left out, and never imported."""
    interpreter = ("interpreter",) if os.environ.get("TRITON_INTERPRET") == "1" else ()
    wanted = [("triton", "triton", "triton", interpreter), ("cuda", "cuda.bindings", "cuda-bindings", ())]
    return tuple(_installed(*entry) for entry in wanted if entry[0] not in skip)
