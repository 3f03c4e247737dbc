"""Finds the nvcc that vendor libraries compile with, and the ptxas that Triton assembles with."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from mla_dispatch.probing.environment import Library

DEFAULT_CUDA_HOME = "/usr/local/cuda"
FIRST_BLACKWELL = 100
ANSWER_SECONDS = 3


def find_nvcc() -> Path:
    """Where the libraries will look: a CUDA_HOME that holds no nvcc still hides the one on PATH."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if not home and (on_path := shutil.which("nvcc")):
        return Path(on_path)
    return Path(home or DEFAULT_CUDA_HOME, "bin", "nvcc")


def find_ptxas(sm: int | None) -> tuple[Path | None, str]:
    """Triton's ptxas for this GPU, and the variable that replaces it."""
    name, variable = "ptxas", "TRITON_PTXAS_PATH"
    bundled = _triton_tools()
    if bundled and (bundled / "ptxas-blackwell").exists() and (sm or 0) >= _first_sm_of_second_ptxas(bundled):
        name, variable = "ptxas-blackwell", "TRITON_PTXAS_BLACKWELL_PATH"
    paths = [os.environ.get(variable), bundled and bundled / name]
    return next((Path(path) for path in paths if path and release_of(Path(path))), None), variable


def release_of(tool: Path | None) -> str | None:
    found = tool and re.search(r"release (\d+\.\d+)", _ask(tool, "--version"))
    return found[1] if found else None


def limit_to_ptxas(library: Library, sm: int) -> Library:
    """Triton imports on any GPU, and then fails each compile if its ptxas predates that GPU."""
    if library.backend != "triton" or library.status != "ok" or "interpreter" in library.features:
        return library
    ptxas, variable = find_ptxas(sm)
    targets = {int(target) for target in re.findall(r"\bsm_(\d+)", _ask(ptxas, "--help"))} if ptxas else set()
    if not targets or sm in targets:
        return library
    return library.model_copy(
        update={
            "status": "unsupported",
            "error": f"its ptxas {release_of(ptxas)} has no target for SM{sm}",
            "fix": f"set {variable} to the ptxas of a CUDA toolkit that has sm_{sm}",
        }
    )


def _triton_tools() -> Path | None:
    try:
        spec = importlib.util.find_spec("triton")
    except (ImportError, ValueError):
        return None
    return Path(spec.origin).parent / "backends" / "nvidia" / "bin" if spec and spec.origin else None


@functools.cache
def _first_sm_of_second_ptxas(tools: Path) -> int:
    """Despite its name, Triton 3.9 uses it from SM90 on. Read from the source, so that Triton is not imported."""
    with suppress(OSError):
        if found := re.search(
            rb"def get_ptxas\(.*?arch (?:<|>=) (\d+)", (tools.parent / "compiler.py").read_bytes(), re.S
        ):
            return int(found[1])
    return FIRST_BLACKWELL


@functools.cache
def _ask(tool: Path, option: str) -> str:
    try:
        answer = subprocess.run([tool, option], stdin=subprocess.DEVNULL, capture_output=True, timeout=ANSWER_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return answer.stdout.decode(errors="replace")
