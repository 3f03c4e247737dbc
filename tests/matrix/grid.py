"""Routes over a grid of machines and problems. With release 0.1.0 on the path, this wrote release_routes.json."""

import hashlib
import itertools
from pathlib import Path

from mla_dispatch import Environment, ModelSpec
from mla_dispatch.matrix.options import Options
from mla_dispatch.probing.environment import Gpu, Library, Toolchain
from mla_dispatch.problem import CacheTraits, Problem

RECORDS = Path(__file__).parent.parent / "environments"
LIBRARIES = (
    "no-vendors",
    "flashinfer-0.6.13",
    "flashinfer-0.6.14",
    "flashinfer-0.6.18",
    "flashinfer-0.7.8",
    "vllm-0.35",
)
SMS = (None, 75, 89, 90, 100, 103, 120, 121, 130)
STRIDE = 7  # shares no factor with the size of any axis, so every value of each is met
TOOLCHAIN = Toolchain(torch="2.13.0", torch_cuda="13.0", nvcc="13.0")
TRITON = Library(backend="triton", module="triton", status="ok", features=("interpreter",))
OPTIONS = (
    Options(),
    Options(disabled={"cuda": "disable="}),
    Options(disabled={"cuda": "disable=", "triton": "disable="}, strict=True),
    Options(forced={"attend": "triton", "scores": "deepgemm"}),
)
VARIATIONS = (
    ({"rope_dim": 0, "topk": 8192}, {"page_size": 16}),
    ({}, {"index_format": "fp4", "deterministic": True}),
    ({}, {"traits": CacheTraits(scales="arbitrary")}),
    ({}, {"traits": CacheTraits(strided_pages=True)}),
)


def problems():
    shapes = [({"num_heads": heads}, {}) for heads in (16, 32, 64, 128)] + [*VARIATIONS]
    for (spec, options), cache_format in itertools.product(shapes, ("fp8_ds_mla", "bf16")):
        spec = {"num_heads": 128, "index_heads": 64, "topk": 2048, "softmax_scale": 0.1} | spec
        yield Problem(ModelSpec(**spec), cache_format, max_tokens=4096, **options)


def machine(libraries, sm):
    recorded = Environment.from_json((RECORDS / f"{libraries}.json").read_bytes()).libraries
    gpu = sm and Gpu(name="GPU", sm=sm, sm_count=100, shared_memory=101376)
    return Environment(gpu=gpu, toolchain=TOOLCHAIN, libraries=(TRITON, *recorded))


def digest(decide, matrix, sm):
    """Of the kernel for every route and token count, with every recorded set of libraries."""
    seen = []
    cases = itertools.product([machine(name, sm) for name in LIBRARIES], problems(), OPTIONS)
    for environment, problem, options in itertools.islice(cases, (sm or 0) % STRIDE, None, STRIDE):
        for route, bands in sorted(decide(matrix, environment, problem, options).routes.items()):
            named = [(b.rule.id, b.candidate.module, b.max_tokens) for b in bands]
            seen.append((route, [[*run][-1] for _, run in itertools.groupby(named, lambda band: band[:2])]))
    return hashlib.sha256(repr(seen).encode()).hexdigest()[:12]
