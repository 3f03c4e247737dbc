"""DeepGEMM's real kernels, reading caches that we wrote."""

import pytest
import torch

import mla_dispatch as md
from tests.vendors.cases import assert_scores, assert_selects_in_place, index_query, paged_keys, plan_or_skip, spec_of

pytestmark = pytest.mark.gpu

LENGTHS = [100, 0, 131072, 1, -3, 8191, 0]


def deepgemm_plan(index_heads=64, ratio=1, **options):
    spec = spec_of(index_heads=index_heads, index_ratio=ratio)
    return plan_or_skip(spec, {"scores": "deepgemm"}, max_tokens=4096, max_context=140000 * ratio, **options)


def check(plan, cache, batch, every=1):
    q, weights = index_query(plan, batch.num_tokens)
    assert_scores(cache, q, weights, batch, plan.scores(cache, q, weights, batch), every, plan.spec.index_ratio)


@pytest.mark.parametrize("next_n", [1, 2, 3, 4])
@pytest.mark.parametrize("heads", [8, 64])
def test_decode(heads, next_n):
    plan = deepgemm_plan(heads)
    cache, table, seq_lens = paged_keys(plan, LENGTHS)
    check(plan, cache, md.Batch.decode(table, seq_lens, next_n))


@pytest.mark.parametrize("heads", [32, 64])
@pytest.mark.parametrize("query_lens", [[100, 1, 131, 1, 0, 3, 60], [0, 0, 0, 0, 0, 300, 0], [1, 1, 5, 1, 0, 2, 0]])
def test_ragged(heads, query_lens):
    plan = deepgemm_plan(heads)
    cache, table, seq_lens = paged_keys(plan, LENGTHS)
    check(plan, cache, md.Batch.ragged(table, seq_lens, query_lens), every=3)


def test_select_picks_from_each_kernels_own_scores():
    plan = deepgemm_plan()
    cache, table, seq_lens = paged_keys(plan, LENGTHS)
    assert_selects_in_place(plan, cache, md.Batch.ragged(table, seq_lens, [3, 1, 70, 1, 0, 50, 0]))


@pytest.mark.parametrize(("requests", "next_n"), [(32, 1), (33, 1), (64, 2), (200, 1), (1024, 1), (400, 3)])
def test_many_requests(requests, next_n):
    plan = deepgemm_plan(disable=["triton"])
    cache, table, seq_lens = paged_keys(plan, [request * 37 % 700 * (request % 5 > 0) for request in range(requests)])
    check(plan, cache, md.Batch.decode(table, seq_lens, next_n))


@pytest.mark.parametrize("ratio", [2, 4])
def test_compressed_keys(ratio):
    plan = deepgemm_plan(16, ratio)
    cache, table, entries = paged_keys(plan, LENGTHS)
    seq_lens = entries * ratio + torch.arange(len(LENGTHS), dtype=torch.int32, device=plan.device) % ratio
    for next_n in (1, 2, 3):
        check(plan, cache, md.Batch.decode(table, seq_lens, next_n))
    query_lens = [100 * ratio, 1, 131, 1, 0, 3, 0]
    batch = md.Batch.ragged(table, seq_lens, query_lens)
    check(plan, cache, batch, every=3)
    q, weights = index_query(plan, batch.num_tokens + 5)
    on_device = md.Batch.ragged(table, seq_lens, seq_lens.new_tensor(query_lens), num_tokens=len(q))
    assert_scores(cache, q, weights, batch, plan.scores(cache, q, weights, on_device)[:-5], 3, ratio)


def test_strided_pages_tables_and_lengths():
    plan = deepgemm_plan()
    cache, table, seq_lens = paged_keys(plan, [100, 3000, 0])
    wrapped = plan.wrap_cache(None, torch.stack([cache.index, cache.index], 1)[:, 1])
    table, seq_lens = torch.stack([table, table], -1)[..., 0], seq_lens.repeat_interleave(2)[::2]
    check(plan, wrapped, md.Batch.decode(table, seq_lens))
    check(plan, wrapped, md.Batch.ragged(table, seq_lens, [1, 70, 0]))


@pytest.mark.parametrize(("copies", "next_n"), [(1, 1), (1, 3), (6, 2)])
def test_a_graph_captured_on_padding_replays_at_new_lengths(copies, next_n):
    plan = deepgemm_plan()
    cache, table, seq_lens = paged_keys(plan, LENGTHS)
    table, seq_lens = table.repeat(copies, 1), seq_lens.repeat(copies)
    layers = [cache, plan.wrap_cache(None, cache.index.clone())]
    batch = md.Batch.decode(table, torch.zeros_like(seq_lens), next_n)
    q, weights = index_query(plan, batch.num_tokens)
    assert (plan.select(cache, q, weights, batch) == -1).all()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [plan.scores(layer, q, weights, batch) for layer in layers]
    for lengths in (seq_lens, seq_lens // 3):
        batch.seq_lens.copy_(lengths)
        graph.replay()
        for scores in results:
            assert_scores(cache, q, weights, batch, scores)


def test_repeats_bit_for_bit():
    plan = deepgemm_plan(deterministic=True)
    cache, table, seq_lens = paged_keys(plan, LENGTHS)
    batch = md.Batch.ragged(table, seq_lens, [1, 1, 64, 1, 0, 3, 0])
    q, weights = index_query(plan, batch.num_tokens)
    assert torch.equal(plan.scores(cache, q, weights, batch), plan.scores(cache, q, weights, batch))
