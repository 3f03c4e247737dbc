"""The overlay that `mla-dispatch tune` saves: which rule was the fastest here, by token count."""

import hashlib
import json
import logging
from importlib import metadata
from pathlib import Path
from typing import Literal

from pydantic import PositiveInt, ValidationError

from mla_dispatch.facts import ROUTES, VERSION_1_FEATURES, Fact
from mla_dispatch.matrix.options import Tuning
from mla_dispatch.probing.environment import Environment, Record
from mla_dispatch.problem import Problem
from mla_dispatch.state import state_directory, switch, write_atomically

SWITCH = "MLA_DISPATCH_TUNING"
# Other facts bound a plan or describe a wrapped cache. They may rule a kernel out, which the decision still checks.
KEYED_FACTS = (
    *("num_heads", "index_heads", "topk", "kv_lora_rank", "rope_dim", "index_dim"),
    *("cache_format", "index_format", "page_size", "deterministic"),
)

logger = logging.getLogger("mla_dispatch")


class Overlay(Record):
    version: Literal[1]
    key: dict[str, Fact]
    builds: dict[str, str]
    routes: dict[str, list[tuple[PositiveInt | None, str]]]


def overlay_path(environment: Environment, problem: Problem) -> Path:
    digest = hashlib.sha256(json.dumps(_key(environment, problem), sort_keys=True).encode()).hexdigest()
    return state_directory() / "tuning" / f"{digest[:24]}.json"


def save_tuning(environment: Environment, problem: Problem, tuning: Tuning) -> Path:
    routes = {route: list(bands) for route, bands in tuning.items()}
    overlay = Overlay(version=1, key=_key(environment, problem), builds=_builds(environment), routes=routes)
    path = overlay_path(environment, problem)
    write_atomically(path, overlay.model_dump_json(indent=2))
    return path


def load_tuning(environment: Environment, problem: Problem) -> Tuning:
    """Empty unless this GPU was tuned for this problem with these builds. Never raises."""
    if not switch(SWITCH, default=True):
        return {}
    path = overlay_path(environment, problem)
    try:
        overlay = Overlay.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValidationError):
        return _ignore(path, "it is unreadable, or from another release")
    if overlay.key != _key(environment, problem):
        return _ignore(path, "it was measured for another GPU or problem")
    # A library that has since been removed or disabled only gives its bands back to the matrix.
    changed = [name for name, build in _builds(environment).items() if overlay.builds.get(name) != build]
    if changed:
        return _ignore(path, f"{', '.join(changed)} changed since it was measured")
    return {route: bands for route, bands in overlay.routes.items() if route in ROUTES}


def _ignore(path: Path, reason: str) -> Tuning:
    # Logged, because a warning can be turned into an error, and this must not stop a server from starting.
    logger.warning("mla-dispatch ignores %s: %s. Run `mla-dispatch tune` again, or delete it.", path, reason)
    return {}


def _key(environment: Environment, problem: Problem) -> dict[str, Fact]:
    facts = {name: value for name, value in problem.facts().items() if name in KEYED_FACTS}
    if features := sorted(problem.features - {*VERSION_1_FEATURES, "other_page_size"}):
        facts["features"] = " ".join(features)
    if (gpu := environment.gpu) is None:
        return {"gpu": "none", **facts}
    return {"gpu": gpu.name, "sm": gpu.sm, "sm_count": gpu.sm_count, "shared_memory": gpu.shared_memory, **facts}


def _builds(environment: Environment) -> dict[str, str]:
    try:
        release = metadata.version("mla-dispatch")
    except metadata.PackageNotFoundError:
        release = "checkout"
    libraries = {
        library.module: f"{library.distribution} {library.version}"
        for library in environment.libraries
        if library.status == "ok"
    }
    return {"mla-dispatch": release, "torch": str(environment.toolchain.torch), **libraries}
