"""Which vendor kernel each recorded set of real wheels gets on each GPU, and why the others are passed over."""

import pytest

import mla_dispatch as md
from mla_dispatch.matrix.names import VENDORS
from mla_dispatch.matrix.options import Options
from mla_dispatch.probing.cards import suppose
from mla_dispatch.problem import CacheTraits
from mla_dispatch.runtime.planner import Request, decide_request, require_served
from tests.contract.releases import LIBRARY_SETS, RECORDS
from tests.vendors.cases import V4, spec_of


def decide(
    name,
    sm,
    dtype="auto",
    *,
    forced=None,
    disable=(),
    traits=None,
    torch=None,
    nvcc="13.0",
    spec=None,
    **options,
):
    environment = suppose(md.Environment.from_json((RECORDS / f"{name}.json").read_text()), sm)
    torch = torch or ("2.11.0" if "sgl-deep-gemm-0.1.3" in LIBRARY_SETS[name] else "2.13.0")
    toolchain = environment.toolchain.model_copy(update={"torch": torch, "nvcc": nvcc})
    options = {"max_tokens": 4096, **options}
    request = Request(spec or spec_of(128), Options.from_arguments(forced, disable, False), dtype, **options)
    return decide_request(request, environment.model_copy(update={"toolchain": toolchain}), traits)


def vendor_for(decision, route):
    """The one that serves the fewest tokens."""
    return next((band.candidate.module for band in decision.routes[route] if band.rule.backend in VENDORS), None)


def able_vendor(decision, route):
    return next((entry.module for entry in decision.candidates[route] if entry.rule.backend in VENDORS), None)


def rejection(decision, rule):
    return next(entry for entry in decision.rejected if entry.rule == rule)


def on(sms, *row):
    return [pytest.param(sm, *row, marks=pytest.mark.sm(sm)) for sm in sms]


HOPPER, DATACENTER, WORKSTATION = (90,), (100, 103), (120, 121)
VLLM_GEMM, VLLM_MLA = "vllm.third_party.deep_gemm", "vllm.third_party.flashmla.flash_mla_interface"


@pytest.mark.parametrize(
    ("sm", "name", "fp8_scores", "fp4_scores", "fp8_attend", "bf16_attend"),
    [
        *on(HOPPER + DATACENTER + WORKSTATION, "no-vendors", None, None, None, None),
        *on(HOPPER + WORKSTATION, "flashinfer-0.6.13", None, None, None, None),
        *on(DATACENTER, "flashinfer-0.6.13", None, None, None, "flashinfer"),
        *on(HOPPER, "flashinfer-0.6.14", "deep_gemm", None, None, None),
        *on(DATACENTER, "flashinfer-0.6.14", "deep_gemm", "deep_gemm", None, "flashinfer"),
        *on(WORKSTATION, "flashinfer-0.6.14", "deep_gemm", "deep_gemm", "flashinfer", None),
        *on(HOPPER, "flashinfer-0.6.18", "deep_gemm", None, "flash_mla", "flash_mla"),
        *on(DATACENTER, "flashinfer-0.6.18", "deep_gemm", "deep_gemm", "flash_mla", "flashinfer"),
        *on(WORKSTATION, "flashinfer-0.6.18", None, None, "flashinfer", None),
        *on(HOPPER, "flashinfer-0.7.8", "deep_gemm", None, "flash_mla", "flash_mla"),
        *on(DATACENTER, "flashinfer-0.7.8", None, None, "flash_mla", "flashinfer"),
        *on(WORKSTATION, "flashinfer-0.7.8", "deep_gemm", "deep_gemm", "flashinfer", None),
        *on(HOPPER, "vllm-0.35", VLLM_GEMM, None, VLLM_MLA, VLLM_MLA),
        *on(DATACENTER, "vllm-0.35", None, VLLM_GEMM, VLLM_MLA, VLLM_MLA),
        *on(WORKSTATION, "vllm-0.35", VLLM_GEMM, VLLM_GEMM, None, None),
    ],
)
def test_the_vendor_that_runs(sm, name, fp8_scores, fp4_scores, fp8_attend, bf16_attend):
    fp8, fp4 = decide(name, sm, "fp8"), decide(name, sm, index_cache_dtype="fp4")
    for route, vendor in (("scores.ragged", fp8_scores), ("attend", fp8_attend)):
        if sm in HOPPER:  # ours come first there
            assert (vendor_for(fp8, route), able_vendor(fp8, route)) == (None, vendor)
        else:
            assert vendor_for(fp8, route) == vendor
    assert vendor_for(decide(name, sm, "bf16"), "attend") == bf16_attend
    assert vendor_for(fp4, "scores") == fp4_scores
    assert fp8.cudagraph
    if fp4_scores is None:
        with pytest.raises(md.MLADispatchError, match=r"(?s)no kernel can run scores.*deepgemm-fp4"):
            require_served(fp4)


@pytest.mark.parametrize(
    ("sm", "name", "rule", "reason"),
    [
        *on(WORKSTATION, "no-vendors", "flashinfer-sm120", "flashinfer is not installed"),
        *on(WORKSTATION, "flashinfer-0.6.13", "flashinfer-sm120", "does not take kv_scale_format (added in 0.6.14)"),
        *on(WORKSTATION, "flashinfer-0.6.13", "deepgemm-sm120", "deep-gemm 1.0.0 is unsupported: it has no paged MQA"),
        *on(WORKSTATION, "flashinfer-0.6.18", "deepgemm-sm120", "sgl-deep-gemm 0.1.3 lacks sm120_fp8_paged_mqa"),
        *on(DATACENTER, "flashinfer-0.7.8", "deepgemm-sm100", "lacks fp32_key_scales_on_sm100"),
    ],
)
def test_a_rejection_names_its_cause_and_a_fix(sm, name, rule, reason):
    found = rejection(decide(name, sm, torch="2.13.0"), rule)
    assert reason in found.reason
    assert found.fix.startswith("pip install")


@pytest.mark.sm(120)
def test_forcing_a_flashinfer_without_kv_scale_format_raises():
    with pytest.raises(md.MLADispatchError, match=r"kv_scale_format \(added in 0\.6\.14\)"):
        require_served(decide("flashinfer-0.6.13", 120, forced={"attend": "flashinfer"}))


@pytest.mark.parametrize(("sm", "vendor"), [*on(HOPPER + DATACENTER, None), *on(WORKSTATION, "flashinfer")])
def test_arbitrary_scales_reach_only_a_reader_that_keeps_them(sm, vendor):
    assert vendor_for(decide("flashinfer-0.7.8", sm, "fp8", traits=CacheTraits("arbitrary")), "attend") == vendor


@pytest.mark.sm(120)
@pytest.mark.parametrize("options", [{"spec": spec_of(topk=2176)}, {"spec": spec_of(rope_dim=0)}, {"page_size": 16}])
def test_shapes_that_flashinfer_cannot_take_are_routed_on(options):
    assert vendor_for(require_served(decide("flashinfer-0.6.14", 120, **options)), "attend") is None


def test_a_known_bad_build_is_passed_over_only_under_the_torch_that_breaks_it():
    found = rejection(decide("flashinfer-0.6.14", 90, torch="2.11.0+cu130"), "deepgemm-sm90")
    assert "known-bad" in found.reason
    assert able_vendor(decide("flashinfer-0.6.14", 90, torch="2.13.0"), "scores.ragged") == "deep_gemm"


@pytest.mark.parametrize("nvcc", [None, "11.8"])
def test_deepgemm_needs_nvcc(nvcc):
    assert "nvcc" in rejection(decide("flashinfer-0.6.18", 90, nvcc=nvcc), "deepgemm-sm90").reason


@pytest.mark.sm(90)
@pytest.mark.parametrize(
    ("heads", "cache", "tokens", "rule"),
    [
        (16, "fp8", 1, "cuda-attend-slim"),
        (16, "fp8", 4096, "cuda-attend-slim"),
        (32, "fp8", 128, "cuda-attend-slim"),
        (64, "fp8", 8, "cuda-attend-slim"),
        (64, "fp8", 128, "cuda-attend-wide"),
        (128, "fp8", 128, "cuda-attend-wide"),
        (128, "fp8", 4096, "cuda-attend-wide"),
        (16, "bf16", 1, "cuda-attend-slim"),
        (16, "bf16", 4096, "cuda-attend-slim"),
        (32, "bf16", 8, "cuda-attend-slim"),
        (32, "bf16", 32, "cuda-attend-wide"),
        (64, "bf16", 4, "cuda-attend-slim"),
        (64, "bf16", 8, "cuda-attend-wide"),
        (128, "bf16", 8, "cuda-attend-wide"),
        (128, "bf16", 4096, "flashmla-bf16-sm90"),
    ],
)
def test_attend_follows_the_measured_crossovers(heads, cache, tokens, rule):
    bands = decide("flashinfer-0.6.18", 90, cache, spec=spec_of(num_heads=heads)).routes["attend"]
    assert next(band for band in bands if tokens <= (band.max_tokens or tokens)).rule.id == rule


@pytest.mark.sm(90)
def test_without_our_cuda_kernels_the_vendors_come_before_triton():
    decision = decide("flashinfer-0.6.18", 90, "fp8", spec=spec_of(num_heads=16), disable=["cuda"])
    assert [band.rule.backend for band in decision.routes["attend"]] == ["triton", "flashmla"]
    assert vendor_for(decision, "scores") == "deep_gemm"


@pytest.mark.parametrize(
    ("sm", "name", "dtype", "rule"),
    [
        *on(WORKSTATION, "flashinfer-0.7.8", "fp8", "flashinfer-v4-sm120"),
        *on(WORKSTATION, "flashinfer-0.6.18", "fp8", None),
        *on(DATACENTER, "flashinfer-0.7.8", "fp8", "flashmla-v4-sm100"),
        *on(DATACENTER, "vllm-0.35", "fp8", "flashmla-v4-sm100"),
        *on(DATACENTER, "flashinfer-0.6.18", "bf16", "flashinfer-v4-sm100"),
        *on(DATACENTER, "flashinfer-0.6.14", "bf16", None),
    ],
)
def test_which_vendor_attends_for_deepseek_v4(sm, name, dtype, rule):
    first = decide(name, sm, dtype, spec=spec_of(64, topk=512, **V4)).routes["attend"][0].rule
    assert (first.id if first.backend in VENDORS else None) == rule


@pytest.mark.parametrize("sm", on(DATACENTER))
def test_flashinfer_scores_where_deepgemm_wants_other_scales(sm):
    routes = decide("flashinfer-0.7.8", sm, spec=spec_of(index_ratio=4)).routes
    assert [band.rule.id for band in routes["scores"]] == ["flashinfer-scores-sm100"]
