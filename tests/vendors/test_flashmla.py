"""FlashMLA's real kernels, reading caches that we wrote."""

import pytest
import torch

from tests.vendors.cases import (
    V4,
    assert_attends,
    attention_case,
    plan_or_skip,
    pool_case,
    randn,
    sink_of,
    spec_of,
    with_gaps,
    write_random,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["fp8", "bf16"])
def dtype(request):
    return request.param


def flashmla_plan(dtype, disable=(), page_size=64, **spec):
    options = {"kv_cache_dtype": dtype, "max_tokens": 4096, "disable": disable, "page_size": page_size}
    return plan_or_skip(spec_of(**spec), {"attend": "flashmla"}, **options)


@pytest.mark.parametrize("context", [100, 131072])
@pytest.mark.parametrize("heads", [8, 16, 64, 128])
def test_matches_the_reference(dtype, heads, context):
    plan = flashmla_plan(dtype, num_heads=heads)
    for tokens in (1, 13):
        assert_attends(plan, *attention_case(plan, tokens, context))


@pytest.mark.parametrize(
    ("tokens", "options"),
    [
        (7, {"topk": 192, "page_size": 16}),
        (7, {"topk": 2176, "page_size": 256}),
        (7, {"topk": 100, "page_size": 1, "disable": ["triton"]}),
        (7, {"num_heads": 200}),
        (1100, {"topk": 128, "num_heads": 96}),
    ],
    ids=str,
)
def test_pads_and_cuts_other_shapes(dtype, tokens, options):
    plan = flashmla_plan(dtype, **options)
    assert_attends(plan, *attention_case(plan, tokens))


def test_a_model_without_rope_runs_on_bf16():
    plan = flashmla_plan("bf16", rope_dim=0)
    assert_attends(plan, *attention_case(plan, 7))


@pytest.mark.parametrize("heads", [8, 64, 200])
def test_sinks_and_a_narrow_list(dtype, heads):
    plan = flashmla_plan(dtype, num_heads=heads, sinks=True)
    cache, q, slots = attention_case(plan, 7)
    for width in (2048, 77):
        assert_attends(plan, cache, q, slots[:, :width], sink=sink_of(plan))


@pytest.mark.parametrize("gap", [0, 16, 1152])
@pytest.mark.parametrize(("page_size", "near_page_size"), [(2, 256), (8, 128), (16, 4), (64, 32), (256, 64)])
def test_reads_the_v4_bytes_that_we_wrote(page_size, near_page_size, gap):
    plan = flashmla_plan("fp8", page_size=page_size, num_heads=64, topk=512, **V4)
    cache, q, slots = attention_case(plan, 13)
    near, near_slots = pool_case(plan, 14, 500, 128, near_page_size)
    if gap:
        if plan.explain().count("flashmla-v4-sm90") == 0:
            pytest.skip("FlashMLA takes other page strides only on SM90")
        cache, near = with_gaps(plan, cache, gap), with_gaps(plan, near, gap)
    for window in (None, (near, near_slots[:13]), (near, near_slots[1:, :50])):
        assert_attends(plan, cache, q, slots, sink=sink_of(plan), window=window)


@pytest.mark.parametrize("heads", [8, 128])
def test_a_graph_over_every_entry_follows_their_count(heads):
    plan = flashmla_plan("fp8", page_size=2, num_heads=heads, topk=8192, index_ratio=128, **V4)
    cache, q, slots = attention_case(plan, 7, 9000)
    options, captured = {"sink": sink_of(plan), "window": pool_case(plan, 7, 500, 128, 256)}, torch.full_like(slots, -1)
    assert_attends(plan, cache, q, captured, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = plan.attend(cache, q, captured, return_lse=True, **options)
    for width in (100, 8192):
        captured[:, :width] = slots[:, :width]
        graph.replay()
        assert_attends(plan, cache, q, captured, result, **options)


def test_reads_slots_past_2_gib(dtype):
    plan = flashmla_plan(dtype)
    cache = plan.allocate_cache(52000)
    slots = torch.arange(52000 * 64 - 2048, 52000 * 64, dtype=torch.int32, device=plan.device)
    write_random(plan, cache, slots)
    assert_attends(plan, cache, randn(plan, 1, 16, 576), slots[None])


@pytest.mark.parametrize("warm", [True, False])
def test_a_graph_replays_with_other_slots(dtype, warm):
    plan = flashmla_plan(dtype, num_heads=64)
    cache, q, slots = attention_case(plan, 12)
    captured = torch.full_like(slots, -1)
    plan.attend(cache, q[: 12 if warm else 5], captured[: 12 if warm else 5])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = plan.attend(cache, q, captured, return_lse=True)
    assert_attends(plan, cache, q, slots)  # must not use a schedule that only the graph fills
    captured.copy_(slots)
    graph.replay()
    assert_attends(plan, cache, q, slots, result)
    assert torch.equal(result[0], plan.attend(cache, q, slots))
