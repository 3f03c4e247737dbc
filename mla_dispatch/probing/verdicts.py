"""Keeps verdicts between runs, for as long as the GPU model and the build that earned them stay the same.

Each has a file of its own, so ranks that start together cannot undo each other's writes.
"""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from mla_dispatch.probing.environment import Environment, Record, Verdict
from mla_dispatch.state import state_directory, write_atomically


class _Stored(Record):
    version: Literal[1] = 1
    build: str
    verdict: Verdict


def load_verdicts(environment: Environment) -> Iterator[Verdict]:
    """Leaves out whatever is damaged, unreadable, of another format version or about another build."""
    with suppress(OSError):
        for path in sorted(_folder(environment).glob("*.json")):
            with suppress(OSError, ValueError):
                stored = _Stored.model_validate_json(path.read_bytes())
                if stored.build == _build(environment, stored.verdict.module):
                    yield stored.verdict


def store_verdict(environment: Environment, verdict: Verdict) -> str | None:
    """Replaces the last verdict on that rule, build and shape. Returns why not, if it cannot."""
    stored = _Stored(build=_build(environment, verdict.module), verdict=verdict)
    try:
        write_atomically(_path(environment, verdict), stored.model_dump_json(indent=2))
    except OSError as error:
        return f"cannot write to {state_directory()}: {error.strerror}"
    return None


def forget_provisional(environment: Environment, verdict: Verdict) -> None:
    """Drops the stored verdict on that rule, build and shape, if it is a provisional one."""
    path = _path(environment, verdict)
    with suppress(OSError, ValueError):
        if _Stored.model_validate_json(path.read_bytes()).verdict.provisional:
            path.unlink()


def _folder(environment: Environment) -> Path:
    """Cards of one model share verdicts, so that verifying one GPU of a node serves all its ranks."""
    gpu = environment.gpu
    model = gpu and (gpu.name, gpu.sm, gpu.sm_count, gpu.shared_memory)
    return state_directory() / "verdicts" / _digest(model, environment.toolchain)


def _path(environment: Environment, verdict: Verdict) -> Path:
    name = _digest(verdict.rule, _build(environment, verdict.module), sorted(verdict.shape.items()))
    return _folder(environment) / f"{name}.json"


def _build(environment: Environment, module: str | None) -> str:
    """Changes when that library or this one is reinstalled, even under the same version number."""
    copies = [(copy.distribution, copy.version) for copy in environment.libraries if copy.module == module]
    return _digest(module, copies, _installed_at(module), _installed_at("mla_dispatch"))


def _installed_at(module: str | None) -> tuple[int, int] | None:
    """Looks the files up without importing anything."""
    top, *rest = (module or "").split(".")
    for entry in sys.path if top else ():
        base = os.path.join(entry, top, *rest)
        for file in (os.path.join(base, "__init__.py"), f"{base}.py"):
            with suppress(OSError):
                status = os.stat(file)
                return int(status.st_mtime), status.st_size
    return None


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
