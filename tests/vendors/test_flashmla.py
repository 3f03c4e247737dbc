"""FlashMLA's real kernels, reading caches that we wrote."""

import pytest
import torch

from tests.vendors.cases import assert_attends, attention_case, plan_or_skip, randn, spec_of, write_random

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
