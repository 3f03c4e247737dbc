"""The matrix that ships: what must hold on every architecture, with every recorded set of libraries."""

import itertools
from pathlib import Path

import pytest

from mla_dispatch import ModelSpec
from mla_dispatch.errors import ConfigError, NoKernelError
from mla_dispatch.matrix.explain import explain
from mla_dispatch.matrix.loading import default_path, load_matrix
from mla_dispatch.matrix.names import VENDORS
from mla_dispatch.matrix.options import Options
from mla_dispatch.matrix.support import architectures, every_rule
from mla_dispatch.probing.cards import suppose
from mla_dispatch.probing.environment import Environment, Library, Toolchain
from mla_dispatch.problem import CacheTraits
from mla_dispatch.runtime.planner import Request, decide_request, require_served

MATRIX = load_matrix(default_path())
ARCHITECTURES = [pytest.param(sm, marks=pytest.mark.sm(sm), id=f"sm{sm}") for sm in architectures(MATRIX)]
RECORDED = {
    path.stem: Environment.from_json(path.read_bytes())
    for path in sorted((Path(__file__).parent.parent / "environments").glob("*.json"))
}
TRITON = Library(backend="triton", module="triton", status="ok", distribution="triton", version="3.6.0")
ONLY_TRITON = Environment(
    toolchain=Toolchain(torch="2.11.0"),
    libraries=(TRITON, *(Library(backend=name, module=name, status="absent") for name in VENDORS)),
)
SPEC = ModelSpec.from_config("deepseek-v3.2", tensor_parallel=8)
SPECS = [
    SPEC,
    ModelSpec.from_config("deepseek-v3.2"),
    ModelSpec.from_config("glm-5", tensor_parallel=8),
    ModelSpec(num_heads=4, index_heads=32, topk=2176, softmax_scale=0.1, rope_dim=0),
]
CACHES = [
    ("fp8", 64, CacheTraits()),
    ("fp8", 16, CacheTraits(scales="arbitrary", strided_pages=True)),
    ("bf16", 64, CacheTraits()),
]


def chosen(decision):
    return [band for bands in decision.routes.values() for band in bands]


def decided(environment, sm, **request):
    return decide_request(Request(SPEC, Options(), **request), suppose(environment, sm))


@pytest.mark.parametrize("libraries", RECORDED)
@pytest.mark.parametrize("sm", ARCHITECTURES)
def test_every_problem_gets_checked_kernels_and_every_other_rule_a_reason(sm, libraries):
    recorded = RECORDED[libraries]
    others = tuple(copy for copy in recorded.libraries if copy.backend != "triton")
    environment = suppose(recorded.model_copy(update={"libraries": (TRITON, *others)}), sm)
    for spec, (dtype, page_size, traits), deterministic in itertools.product(SPECS, CACHES, (False, True)):
        request = Request(
            spec, Options(strict=True), dtype, page_size=page_size, max_tokens=8192, deterministic=deterministic
        )
        decision = require_served(decide_request(request, environment, traits))
        assert decision.cudagraph
        for band in chosen(decision):
            assert band.rule in MATRIX.listed(sm)
            assert band.candidate.library.status == "ok"
            if band.rule.backend not in VENDORS:
                assert band.rule.checked_on(sm) in ("ran", "compiled"), band.rule.id
        used, passed_over = {band.rule.id for band in chosen(decision)}, [entry.rule for entry in decision.rejected]
        assert sorted([*used, *passed_over]) == sorted(rule.id for _, rule in every_rule(MATRIX))
        assert all(entry.reason for entry in decision.rejected)


@pytest.mark.parametrize("sm", ARCHITECTURES)
def test_torch_and_triton_alone_run_the_step_in_a_graph(sm):
    decision = decided(ONLY_TRITON, sm)
    assert {band.rule.backend for band in chosen(decision)} == {"triton"}
    assert decision.cudagraph
    assert decision.problem.cache_format == ("fp8_ds_mla" if sm in (120, 121) else "bf16")
    assert set(VENDORS) <= {entry.backend for entry in decision.rejected}


@pytest.mark.parametrize("sm", ARCHITECTURES)
def test_torch_alone_still_runs_but_without_graphs(sm):
    decision = decided(Environment(), sm)
    assert {band.rule.backend for band in chosen(decision)} == {"torch"}
    assert not decision.cudagraph


@pytest.mark.parametrize("sm", ARCHITECTURES)
def test_an_fp4_indexer_cache_is_refused_without_deepgemm(sm):
    with pytest.raises(NoKernelError, match=r"no kernel can run scores(?s:.*)index_format fp4 needs DeepGEMM"):
        require_served(decided(ONLY_TRITON, sm, index_cache_dtype="fp4"))


@pytest.mark.parametrize("sm", [87, 110, 130])
def test_a_gpu_that_the_matrix_does_not_list_gets_portable_rules_marked_unchecked(sm):
    everything = (TRITON, *(copy for recorded in RECORDED.values() for copy in recorded.libraries))
    decision = decided(Environment(libraries=everything), sm, kv_cache_dtype="fp8")
    described = [band for bands in decision.to_dict()["ops"].values() for band in bands]
    assert [(band["backend"], band["checked"]) for band in described] == [("triton", "unchecked")] * 4


@pytest.mark.parametrize("sm", [80, 100, 120])
def test_a_gpu_routed_as_another_card_takes_its_lists_without_the_vendors(sm):
    real = suppose(RECORDED["flashinfer-0.7.8"], sm)
    imitation = real.model_copy(update={"gpu": real.gpu.model_copy(update={"routed_from": 90})})
    decision = decide_request(Request(SPEC, Options(), "fp8"), imitation)
    without_vendors = decide_request(Request(SPEC, Options.from_arguments(disable=VENDORS), "fp8"), real)
    assert decision.routes == without_vendors.routes
    assert f"MLA_DISPATCH_ROUTE_AS=sm{sm} is on" in explain(decision)


def test_there_are_recorded_environments():
    assert len(RECORDED) > 1


@pytest.mark.parametrize(
    "spelling", ["fp8", "FP8", "fp8_e4m3", "fp8_e4m3fn", "float8_e4m3fn", "torch.float8_e4m3fn", "Fp8_DS_MLA"]
)
def test_every_spelling_of_fp8_is_one_format(spelling):
    assert decided(ONLY_TRITON, 90, kv_cache_dtype=spelling).problem.cache_format == "fp8_ds_mla"


@pytest.mark.parametrize(
    ("dtype", "message"), [("FP8_E5M2", "fp8_e5m2 is refused"), ("fp16", "'fp16' is unknown; use one of auto")]
)
def test_other_dtypes_are_refused_by_name(dtype, message):
    with pytest.raises(ConfigError, match=message):
        decided(ONLY_TRITON, 90, kv_cache_dtype=dtype)
