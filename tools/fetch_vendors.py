"""Unpacks the vendors' released wheels into .vendors/, one folder for each, for the contract tests."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1] / ".vendors"
DEPENDENCIES = ROOT / "dependencies"
# What importing them takes, besides mla-dispatch's own dependencies.
IMPORT_NEEDS = ("apache-tvm-ffi==0.1.11", "click", "einops", "ninja", "portalocker", "requests", "tabulate", "tqdm")


class Release(NamedTuple):
    requirement: str
    keep: tuple[str, ...] = ("",)  # prefixes of the wheel's paths
    drop: tuple[str, ...] = ()
    large: bool = False


C_SOURCES = ("flashinfer/data/", "deep_gemm/include/cut")
PROBED = "/zero_row.cuh"  # the one of those that the probe looks for
RELEASES = {
    release.requirement.replace("==", "-"): release
    for release in (
        Release("flashinfer-python==0.6.13", drop=C_SOURCES),
        Release("flashinfer-python==0.6.14", drop=C_SOURCES),
        Release("flashinfer-python==0.6.18.post1", drop=C_SOURCES),
        Release("flashinfer-python==0.7.8", drop=C_SOURCES),
        Release("sgl-flash-mla==1.0.0"),
        Release("sgl-deep-gemm==0.1.3", drop=C_SOURCES),
        Release("sgl-deep-gemm==0.1.5.post3", drop=C_SOURCES),
        Release("sgl-deep-gemm==0.2.5", drop=C_SOURCES),
        Release("deep-gemm==1.0.0", drop=C_SOURCES),
        Release(
            "vllm==0.35.0",
            keep=("vllm/third_party/deep_gemm/", "vllm/third_party/flashmla/", "vllm/_flashmla_C", "vllm-"),
            large=True,
        ),
    )
}


def pip(*arguments: str | Path) -> None:
    command = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")


def fetch(name: str) -> None:
    """A folder appears whole or not at all, so one that exists is finished."""
    target = ROOT / name
    if target.is_dir():
        return
    with tempfile.TemporaryDirectory(dir=ROOT) as scratch:
        site = Path(scratch, "site")
        if target == DEPENDENCIES:
            pip("install", "--no-compile", "--target", site, *IMPORT_NEEDS)
        else:
            unpack(RELEASES[name], Path(scratch), site)
        shutil.move(site, target)
    print(f"fetched {name}", flush=True)


def unpack(release: Release, scratch: Path, site: Path) -> None:
    pip("download", "--no-deps", "--prefer-binary", "--dest", scratch, release.requirement)
    for source in scratch.glob("*.tar.gz"):  # PyPI's deep-gemm: pure Python, whose build fails for a missing folder
        shutil.unpack_archive(source, scratch, filter="data")
        name = source.name.removesuffix(".tar.gz")
        package = name.partition("-")[0]
        shutil.copytree(scratch / name / package, site / package)
        (site / f"{name}.dist-info").mkdir()
        shutil.copy(scratch / name / "PKG-INFO", site / f"{name}.dist-info" / "METADATA")
        return
    with zipfile.ZipFile(next(scratch.glob("*.whl"))) as wheel:
        paths = [path for path in wheel.namelist() if path.startswith(release.keep)]
        wheel.extractall(site, [path for path in paths if path.endswith(PROBED) or not path.startswith(release.drop)])
    for package in {path.partition("/")[0] for path in paths if ".dist-info" not in path and "/" in path}:
        (site / package / "__init__.py").touch()  # of an engine we keep only its copies of the kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="also vLLM's copies, whose wheel is a large download")
    everything = parser.parse_args().all
    ROOT.mkdir(exist_ok=True)
    names = [DEPENDENCIES.name, *(name for name, release in RELEASES.items() if everything or not release.large)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fetch, names))


if __name__ == "__main__":
    main()
