"""Where each library lives, and how to tell what a build of it offers. Version numbers mislead, so none is used."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from mla_dispatch.probing.environment import PREBUILT
from mla_dispatch.probing.installed import Installation, distributions
from mla_dispatch.probing.signatures import Symbols

OLDEST_NVRTC = (12, 8)  # older ones reject our bulk copies and fences
LAST_PUBLISHED_CUBIN = (0, 6, 13)  # later flashinfer-cubin releases are on FlashInfer's own index only


class UnsupportedError(Exception):
    """The library imports, and offers nothing that we can call."""


@dataclass(frozen=True)
class Build:
    installation: Installation
    module: Any  # None when it was read from source
    symbols: Symbols


@dataclass(frozen=True)
class Copy:
    backend: str
    module: str
    distributions: str  # a pattern for the names that it is published under
    features: Callable[[Build], Iterator[str]]
    symbols: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()  # the files that define `symbols`, for when it cannot be imported
    extension: str | None = None  # its compiled part
    # Inside an engine. Importing it runs the engine's own start-up, which patches torch, so the probe only reads it.
    vendored: bool = False
    # (version, error) -> (error, fix), for failures that have a better answer than installing it again.
    diagnose: Callable[[str | None, str], tuple[str, str | None]] | None = None


def _triton(build: Build) -> Iterator[str]:
    if os.environ.get("TRITON_INTERPRET") == "1":
        yield "interpreter"


def _cuda(build: Build) -> Iterator[str]:
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()  # raises when the library cannot be loaded
    if (major, minor) < OLDEST_NVRTC:
        raise UnsupportedError(
            f"its NVRTC is {major}.{minor}, and our kernels need {OLDEST_NVRTC[0]}.{OLDEST_NVRTC[1]}"
        )
    yield f"nvrtc_{major}.{minor}"


def _flashmla(build: Build) -> Iterator[str]:
    decode = build.symbols.get("flash_mla_with_kvcache", ())
    if "indices" not in decode and "flash_mla_sparse_fwd" not in build.symbols:
        raise UnsupportedError("it has no sparse attention kernel")
    # The releases that wanted lengths here also gave a base-2 LSE from prefill.
    if "cache_seqlens" not in build.symbols.get("get_mla_metadata", ("cache_seqlens",)):
        yield "FlashMLASchedMeta"
    # The release that added enable_batch_invariant dropped SM90 and the 656-byte format. Forks keep them.
    if "use_legacy" in decode:
        kept = build.module.has_legacy() if build.module else bool(build.installation.files("_C_legacy*.so"))
    else:
        interfaces = build.installation.files("flash_mla_interface.py")
        kept = "enable_batch_invariant" not in decode or any(b"656" in file.read_bytes() for file in interfaces)
    if kept:
        yield "v3.2_kernels"


def _deepgemm(build: Build) -> Iterator[str]:
    fp8_only, either = build.symbols.get("fp8_paged_mqa_logits"), build.symbols.get("fp8_fp4_paged_mqa_logits")
    if (fp8_only is None and either is None) or "get_paged_mqa_logits_metadata" not in build.symbols:
        raise UnsupportedError("it has no paged MQA kernel")
    # It compiles at run time, so its headers are the list of its kernels.
    headers = {file.stem for file in build.installation.files("include/deep_gemm/impls/*_mqa_logits.cuh")}
    if not any(header.startswith(("sm90", "sm100")) for header in headers):  # every release with MQA had both
        headers |= {"sm90_fp8_paged_mqa_logits", "sm100_fp8_paged_mqa_logits"}
    if "sm100_mqa_logits" in headers:  # later, one kernel for all four
        headers |= {"sm100_fp8_paged_mqa_logits", "sm100_fp4_paged_mqa_logits"}
    for header in sorted(headers):
        if re.fullmatch(r"sm\d+_fp[48]_paged_mqa_logits", header) and (either is not None or "fp8" in header):
            yield header.removesuffix("_logits")
    # The release that dropped clean_logits reads only ue8m0 scales on SM100.
    if fp8_only is not None or "clean_logits" in (either or ()):
        yield "fp32_key_scales_on_sm100"
    if either is None and inspect.isbuiltin(getattr(build.module, "fp8_paged_mqa_logits", None)):
        yield "one_length_per_request"


def _flashinfer(build: Build) -> Iterator[str]:
    if not build.symbols:
        raise UnsupportedError("it has no MLA decode function")
    if distributions("flashinfer_jit_cache", sys.path):
        yield PREBUILT
    # Without this header, SM120 reads slot 0 in place of a missing entry.
    if build.installation.files("data/include/flashinfer/attention/sparse_mla_sm120/common/zero_row.cuh"):
        yield "zero_row"


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version.partition("+")[0])[:3])


def _diagnose_flashinfer(version: str | None, error: str) -> tuple[str, str | None]:
    # Its message ends by offering a variable that turns the check off, which would load kernels of another release.
    error = re.sub(r" Set FLASHINFER_DISABLE_VERSION_CHECK[^.]*\.?", "", error)
    if version is None:
        return error, None
    companions = distributions("flashinfer_(cubin|jit_cache)", sys.path)
    strays = {name: found for name, found in companions if found.partition("+")[0] != version.partition("+")[0]}
    if not strays:
        return error, None
    listed = " and ".join(f"{name} {found}" for name, found in strays.items())
    fix = f"pip uninstall -y {' '.join(strays)}"  # it then fetches or builds what it needs
    if list(strays) == ["flashinfer-cubin"] and _release(version) <= LAST_PUBLISHED_CUBIN:
        fix = f"pip install flashinfer-cubin=={version}"
    return f"flashinfer-python {version} does not match {listed} ({error})", fix


FLASHMLA_SYMBOLS = ("flash_mla_with_kvcache", "flash_mla_sparse_fwd", "get_mla_metadata")
FLASHINFER_SYMBOLS = (
    "mla.trtllm_batch_decode_with_kv_cache_mla",
    "mla.trtllm_batch_decode_sparse_mla_dsv4",
    "fp8_paged_mqa_logits",
    "sm120_paged_mqa_logits.fp8_paged_mqa_logits",
)
DEEPGEMM_SYMBOLS = (
    "fp8_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_fp4_mqa_logits",
    "get_paged_mqa_logits_metadata",
)

# In order of preference within each backend.
COPIES = (
    Copy(
        "flashmla",
        "flash_mla",
        r"\w*flash_?mla",
        _flashmla,
        FLASHMLA_SYMBOLS,
        sources=("flash_mla_interface.py",),
        extension="*.so",
    ),
    Copy(
        "flashmla",
        "vllm.third_party.flashmla.flash_mla_interface",
        "vllm",
        _flashmla,
        FLASHMLA_SYMBOLS,
        sources=("flash_mla_interface.py",),
        extension="../../_flashmla_C*",
        vendored=True,
    ),
    Copy(
        "flashinfer",
        "flashinfer",
        "flashinfer(_python)?",
        _flashinfer,
        FLASHINFER_SYMBOLS,
        diagnose=_diagnose_flashinfer,
    ),
    Copy(
        "deepgemm",
        "deep_gemm",
        r"\w*deep_?gemm",
        _deepgemm,
        DEEPGEMM_SYMBOLS,
        sources=("__init__.py", "_C.py"),
        extension="_C*.so",
    ),
    Copy(
        "deepgemm",
        "vllm.third_party.deep_gemm",
        "vllm",
        _deepgemm,
        DEEPGEMM_SYMBOLS,
        sources=("__init__.py", "_C.py"),
        extension="_C*.so",
        vendored=True,
    ),
    Copy("cuda", "cuda.bindings", "cuda_bindings", _cuda),
    Copy("triton", "triton", r"(pytorch_)?triton", _triton),
)
