"""Runs checks beside one released vendor build. Builds share import names, so each gets a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from mla_dispatch import Environment

REPOSITORY = Path(__file__).resolve().parents[2]
VENDORS = REPOSITORY / ".vendors"
OPTIONAL = ("vllm",)  # fetched only with --all
RECORDS = REPOSITORY / "tests" / "environments"
LIBRARY_SETS = {
    "no-vendors": (),
    "flashinfer-0.6.13": ("flashinfer-python-0.6.13", "deep-gemm-1.0.0"),
    "flashinfer-0.6.14": ("flashinfer-python-0.6.14", "sgl-deep-gemm-0.1.5.post3"),
    "flashinfer-0.6.18": ("flashinfer-python-0.6.18.post1", "sgl-flash-mla-1.0.0", "sgl-deep-gemm-0.1.3"),
    "flashinfer-0.7.8": ("flashinfer-python-0.7.8", "sgl-flash-mla-1.0.0", "sgl-deep-gemm-0.2.5"),
    "vllm-0.35": ("vllm-0.35.0", "deep-gemm-1.0.0"),
}
PROBE = """
from mla_dispatch import Environment
from mla_dispatch.probing.libraries import probe_libraries
print(Environment(libraries=probe_libraries()).to_json())
"""


def site_of(release):
    site = VENDORS / release
    if not site.is_dir():
        optional = release.startswith(OPTIONAL)
        message = f"needs {release}: run python tools/fetch_vendors.py{' --all' if optional else ''}"
        if os.environ.get("MLA_DISPATCH_REQUIRE_VENDORS") == "1" and not optional:
            pytest.fail(message)
        pytest.skip(message)
    return site


def run_beside(sites, *arguments, **variables):
    """Runs Python with no GPU, and returns what it printed."""
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, [REPOSITORY, *sites, VENDORS / "dependencies", *inherited])),
        "CUDA_VISIBLE_DEVICES": "",
        "FLASHINFER_WORKSPACE_BASE": str(VENDORS / "home"),
        "OMP_NUM_THREADS": "1",
        **variables,
    }
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, cwd=REPOSITORY, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-4000:]
    return done.stdout


def check(release, sm, selection):
    """Runs the tests of tests/contract/checks/ that `selection` names, with the library believing it is on `sm`."""
    tests = [f"tests/contract/checks/{name}" for name in selection]
    options = ["-q", "--tb=short", "-p", "no:cacheprovider"]
    printed = run_beside([site_of(release)], "-m", "pytest", *tests, *options, CONTRACT_SM=str(sm))
    assert "skipped" not in printed, printed


def probe_beside(sites):
    return Environment.from_json(run_beside(sites, "-c", PROBE, TRITON_INTERPRET="0"))
