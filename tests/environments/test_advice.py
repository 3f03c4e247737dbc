"""The commands that the shipped matrix advises, and the builds that it shuns, by torch, CUDA and engine."""

import itertools

import pytest

import mla_dispatch as md
from mla_dispatch.matrix.options import Options
from mla_dispatch.probing.cards import suppose
from mla_dispatch.probing.environment import PREBUILT, Library, Toolchain
from mla_dispatch.runtime.planner import Request, decide_request
from tests.contract.releases import LIBRARY_SETS, RECORDS
from tests.release.frozen import MATRIX as RELEASED_MATRIX

SMS = (80, 90, 100, 120)
OLD_GEMM, NEW_GEMM = "pip install sgl-deep-gemm==0.1.3", "pip install sgl-deep-gemm==0.1.5.post3"


def machine(name, sm, torch="2.13.0", cuda="13.0", nvcc="13.0", **packages):
    environment = suppose(md.Environment.from_json((RECORDS / f"{name}.json").read_text()), sm)
    toolchain = Toolchain(torch=torch, torch_cuda=cuda, nvcc=nvcc)
    return environment.model_copy(update={"toolchain": toolchain, "packages": packages})


def decide(environment, dtype="fp8", tp=1, matrix=None):
    spec = md.ModelSpec.from_config("deepseek-v3.2", tp)
    return decide_request(Request(spec, Options(), dtype, matrix=matrix, max_tokens=4096), environment)


def rejection(environment, rule):
    return next(entry for entry in decide(environment).rejected if entry.rule == rule)


def fixes(environment, **options):
    decisions = (decide(environment, dtype, **options) for dtype in ("fp8", "bf16"))
    return {entry.fix for decision in decisions for entry in decision.rejected} - {None}


def attend(environment, dtype="fp8", tp=1):
    return [band.rule.id for band in decide(environment, dtype, tp).routes["attend"]]


@pytest.mark.parametrize(
    ("torch", "sm", "fix"),
    [
        ("2.11.0+cu130", 90, OLD_GEMM),
        ("2.11.0", 100, OLD_GEMM),
        ("2.11.0", 120, None),
        ("2.12.1", 90, None),
        ("2.13.0", 90, NEW_GEMM),
        ("2.14.1+cu130", 120, NEW_GEMM),
        ("2.16.0", 90, None),
    ],
)
def test_the_deepgemm_that_is_advised_works_under_that_torch(torch, sm, fix):
    assert rejection(machine("no-vendors", sm, torch), f"deepgemm-sm{sm}").fix == fix


@pytest.mark.parametrize(
    ("name", "torch", "fix"), [("flashinfer-0.6.18", "2.13.0", NEW_GEMM), ("flashinfer-0.6.14", "2.11.0", OLD_GEMM)]
)
def test_a_deepgemm_for_another_torch_is_known_bad(name, torch, fix):
    found = rejection(machine(name, 90, torch), "deepgemm-sm90")
    assert "known-bad" in found.reason
    assert found.fix == fix


@pytest.mark.parametrize("matrix", [None, RELEASED_MATRIX], ids=["shipped", "released"])
@pytest.mark.parametrize(("name", "packages"), [("vllm-0.35", {}), ("flashinfer-0.6.13", {"sglang": "1.0.1"})])
def test_beside_an_engine_no_package_is_advised(name, packages, matrix):
    for sm, cuda in itertools.product(SMS, ("12.6", "13.0")):
        assert fixes(machine(name, sm, cuda=cuda, **packages), matrix=matrix) == set()


@pytest.mark.parametrize("name", LIBRARY_SETS)
def test_no_installed_build_is_advised(name):
    for sm, torch in itertools.product(SMS, ("2.11.0", "2.13.0")):
        environment = machine(name, sm, torch)
        builds = [f"{copy.distribution}=={copy.version}" for copy in environment.libraries]
        assert not [fix for fix in fixes(environment) if fix.split()[-1] in builds]


def test_a_cuda_12_torch_is_offered_no_wheel_that_links_cuda_13():
    assert not [
        fix for sm in SMS for fix in fixes(machine("no-vendors", sm, cuda="12.9")) if "sgl-" in fix or ">=0.7" in fix
    ]
    assert rejection(machine("no-vendors", 120, cuda="12.9"), "flashinfer-sm120").fix.endswith('"cuda-python<13"')


def test_advice_keeps_flashinfer_and_deepgemm_on_one_tvm_ffi():
    assert rejection(machine("no-vendors", 120, "2.11.0"), "flashinfer-sm120").fix.endswith(',<0.7"')
    assert OLD_GEMM not in fixes(machine("flashinfer-0.7.8", 100, "2.11.0"))


def test_flashinfer_is_not_moved_away_from_its_companion_wheels():
    assert rejection(machine("flashinfer-0.6.13", 120), "flashinfer-sm120").fix
    assert not rejection(machine("flashinfer-0.6.13", 120, **{"flashinfer-cubin": "0.6.13"}), "flashinfer-sm120").fix


@pytest.mark.parametrize(("sm", "kept"), [(90, True), (100, True), (120, True), (103, False), (121, False)])
def test_a_cuda_12_8_torch_keeps_our_kernels_on_the_gpus_that_it_knows(sm, kept):
    environment = machine("no-vendors", sm, cuda="12.8")
    assert all(rule.startswith("cuda-") for rule in attend(environment)) == kept
    assert not [fix for fix in fixes(environment) if "cuda-bindings" in fix]


def test_flashinfer_needs_cuda_12_8_on_sm120_and_nvcc_unless_it_came_compiled():
    assert attend(machine("flashinfer-0.7.8", 120, cuda="12.8")) == ["flashinfer-sm120"]
    bare = machine("flashinfer-0.7.8", 120, nvcc=None)
    assert "nvcc" in rejection(bare, "flashinfer-sm120").reason
    compiled = tuple(Library(**{**dict(copy), "features": (*copy.features, PREBUILT)}) for copy in bare.libraries)
    assert attend(bare.model_copy(update={"libraries": compiled})) == ["flashinfer-sm120"]


@pytest.mark.parametrize(
    ("dtype", "tp", "rules"),
    [
        ("bf16", 8, ["flashinfer-sm100"]),
        ("bf16", 4, ["flashinfer-sm100", "flashmla-bf16-sm100"]),
        ("fp8", 8, ["cuda-attend"]),
        ("fp8", 4, ["flashmla-fp8-sm100"]),
    ],
)
def test_on_sm100_flashmla_takes_many_heads_and_is_not_padded_from_few(dtype, tp, rules):
    assert attend(machine("flashinfer-0.7.8", 100), dtype, tp) == rules
