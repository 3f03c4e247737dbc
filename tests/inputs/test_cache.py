import pytest
import torch

import mla_dispatch as md
from mla_dispatch.errors import FallbackWarning
from mla_dispatch.matrix.options import Options
from mla_dispatch.runtime.planner import Request, decide_request
from tests.conformance.models import V4
from tests.conformance.rules import DEVICE, Shape
from tests.runtime.steps import make_plan


def zeros(*size, dtype=torch.uint8):
    return torch.zeros(size, dtype=dtype, device=DEVICE)


@pytest.fixture(scope="module")
def plan():
    return make_plan()


@pytest.mark.parametrize(
    ("shape", "row", "dtype"),
    [
        (Shape(), 656, torch.uint8),
        (Shape(rope=0), 528, torch.uint8),
        (Shape(dtype="bf16"), 576, torch.bfloat16),
        (Shape(dtype="bf16", rope=0), 512, torch.bfloat16),
    ],
    ids=str,
)
def test_allocated_caches(shape, row, dtype):
    cache = make_plan(shape).allocate_cache(3)
    assert cache.kv.equal(zeros(3, 64, row, dtype=dtype))
    assert cache.index.equal(zeros(3, 64, 132))
    assert (cache.kv.dtype, cache.index.dtype, cache.scales) == (dtype, torch.uint8, "pow2")


@pytest.mark.parametrize(
    "as_engine",
    [
        lambda t: t,
        lambda t: t[:, :, None],
        lambda t: t[:, None],
        lambda t: t.view(torch.float8_e4m3fn),
        lambda t: t[::2],
    ],
)
def test_an_engines_tensors_are_never_copied(plan, as_engine):
    kv, index = zeros(4, 64, 656), zeros(4, 64, 132)
    cache = plan.wrap_cache(as_engine(kv), as_engine(index))
    assert (cache.kv.data_ptr(), cache.index.data_ptr()) == (kv.data_ptr(), index.data_ptr())
    assert cache.kv.shape[1:] == (64, 656)
    assert cache.scales == "arbitrary"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: (zeros(2, 64, 576), None), "convert it once with md.to_fp8_ds_mla"),
        (lambda: (zeros(2, 64, 576, dtype=torch.bfloat16), None), "convert it once"),
        (lambda: (zeros(2, 64, 528), None), r"kv must be .*\[pages, 64, 656\]"),
        (lambda: (zeros(2, 16, 656), zeros(2, 64, 132)), r"kv must be .*got \[2, 16, 656\]"),
        (lambda: (zeros(0, 64, 656), None), "kv must be"),
        (lambda: (zeros(2, 64, 656).to("meta"), None), "on meta"),
        (lambda: (None, zeros(2, 64, 128)), r"index must be .*132"),
        (lambda: (zeros(2, 64, 656), zeros(3, 64, 132)), "as many pages as kv"),
        (lambda: (zeros(2, 64, 672)[..., :656], None), "must be dense"),
        (lambda: (zeros(1, 64, 656).expand(2, -1, -1), None), "apart from the next"),
        (lambda: (zeros(64 * 656 + 4)[4:].view(1, 64, 656), None), "multiple of 16 bytes"),
        (lambda: (None, None), "both None"),
    ],
)
def test_other_layouts_are_refused(plan, make, message):
    with pytest.raises(md.MLADispatchError, match=message):
        plan.wrap_cache(*make())


def test_bad_options_are_refused(plan):
    with pytest.raises(md.MLADispatchError, match="'pow2' or 'arbitrary'"):
        plan.wrap_cache(zeros(1, 64, 656), None, scales="ue8m0")
    with pytest.raises(md.MLADispatchError, match="num_pages must be a positive"):
        plan.allocate_cache(0)
    with pytest.raises(md.MLADispatchError, match="limit of 2,147,483,647 slots"):
        plan.allocate_cache(2**25)


def test_a_wrapped_cache_is_routed_by_its_own_traits():
    def decide(traits):
        options = Options(forced={"scores": "torch" if traits.strided_pages else "triton"})
        return decide_request(Request(Shape().spec, options, "fp8"), md.probe(DEVICE), traits)

    pytest.importorskip("triton")
    plan = md.Plan(decide, DEVICE, 1 << 20)
    plan.wrap_cache(None, zeros(4, 64, 132))
    assert "A wrapped cache" not in plan.explain()
    with pytest.warns(FallbackWarning, match="this wrapped cache needs"):
        plan.wrap_cache(None, zeros(4, 64, 132)[::2])
    assert "A wrapped cache (pow2 scales, strided pages) runs scores, any tokens, on torch" in plan.explain()
    assert not plan.cudagraph


def test_sglangs_pools_are_wrapped_in_place(plan):
    kv, index = zeros(3 * 64, 1, 656), zeros(3, 8448)
    cache = plan.wrap_cache(kv, index)
    assert (cache.kv.shape, cache.index.shape) == ((3, 64, 656), (3, 64, 132))
    assert (cache.kv.data_ptr(), cache.index.data_ptr()) == (kv.data_ptr(), index.data_ptr())
    assert plan.wrap_cache(kv[:, 0], None).kv.shape == (3, 64, 656)


@pytest.mark.parametrize(("page_size", "page_bytes"), [(2, 1728), (64, 37440), (256, 149760)])
def test_v4_pages_are_padded_as_the_engines_pad_them(page_size, page_bytes):
    plan = md.plan(V4.spec, "fp8_ds_mla", device=DEVICE, max_tokens=8, max_context=256)
    ours = plan.allocate_cache(3, page_size=page_size, index=False)
    theirs = plan.wrap_cache(zeros(3, page_bytes), None)
    assert plan.cache_format == "fp8_v4"
    for cache in (ours, theirs):
        assert (cache.kv.shape, cache.kv.stride()) == ((3, page_size, 584), (page_bytes, 584, 1))
