import pytest
import torch

from tests.conformance import data
from tests.conformance.batches import BATCHES, batches
from tests.conformance.rules import BASE, ON_GPU, Shape, cases, gpu_only, is_ours, plan_with, require
from tests.conformance.verdicts import assert_scores, assert_select, assert_top_k

SHAPES = [
    Shape(index_heads=32),
    Shape(index_heads=5, page=48),
    Shape(page=16, strided=True),
    *gpu_only(
        Shape(index_heads=128, page=256),
        Shape(index_heads=16, page=1),
        Shape(strided=True),
        Shape(sm120_tiles=True),
    ),
]


def setting(rule, shape, lengths, new, strided=False, **options):
    scene = data.requests(shape, lengths, new, strided=strided)
    require(rule, shape, scene.batch.kind, max(1, len(scene.rows)))
    plan = plan_with(rule, shape, **options)
    return plan, data.cache_for(plan, shape, scene), scene, *data.index_queries(shape, len(scene.rows))


@cases("scores")
@batches()
def test_batches_match_the_reference(rule, shape, lengths, new):
    plan, cache, scene, q, weights = setting(rule, shape, lengths, new)
    scores = plan.scores(cache, q, weights, scene.batch)
    assert_scores(shape, cache, scene, q, weights, scores)
    assert_top_k(shape, scene, scores, plan.select(cache, q, weights, scene.batch))


@cases("scores", SHAPES)
@batches("draft3", "mixed", *gpu_only("decode"))
def test_shapes_match_the_reference(rule, shape, lengths, new):
    plan, cache, scene, q, weights = setting(rule, shape, lengths, new)
    assert_scores(shape, cache, scene, q, weights, plan.scores(cache, q, weights, scene.batch))


@cases("scores")
@batches("decode", "mixed")
def test_e4m3_query_bf16_weights_strided_tables_and_out(rule, shape, lengths, new):
    plan, cache, scene, q, weights = setting(rule, shape, lengths, new, strided=True)
    q, weights = (q * 16).to(data.E4M3), weights.bfloat16()
    out = data.randn(len(q), scene.table.shape[1] * shape.page, dtype=torch.float32)
    assert plan.scores(cache, q, weights, scene.batch, out=out) is out
    assert_scores(shape, cache, scene, q, weights, out)


@cases("scores")
@batches("draft3", *gpu_only("decode", "mixed"))
@pytest.mark.parametrize("rows", [2, 7])
def test_select_in_pieces(rule, shape, lengths, new, rows):
    context = (max(lengths) // shape.page + 2) * shape.page
    plan, cache, scene, q, weights = setting(
        rule, shape, lengths, new, max_context=context, score_bytes=4 * rows * context
    )
    assert_select(shape, cache, scene, q, weights, plan.select(cache, q, weights, scene.batch))


@cases("scores")
@pytest.mark.parametrize("inference", [False, True])
def test_one_batch_edited_in_place_between_steps(rule, shape, inference):
    with torch.inference_mode(inference):
        plan, cache, scene, q, weights = setting(rule, shape, *BATCHES["draft2"])
        layers = [cache, data.cache_for(plan, shape, scene)]
        lengths = scene.batch.seq_lens.clone()
        scene.batch.seq_lens.clamp_(max=3)
        plan.scores(layers[0], q, weights, scene.batch)
        scene.batch.seq_lens.copy_(lengths)
        for layer in reversed(layers):
            assert_scores(shape, layer, scene, q, weights, plan.scores(layer, q, weights, scene.batch))


@cases("scores", where=is_ours)
@batches("decode", "mixed")
def test_out_of_range_pages_and_lengths_harm_no_other_request(rule, shape, lengths, new):
    plan, cache, scene, q, weights = setting(rule, shape, lengths, new)
    scene.table[0, :3] = data.ints([cache.num_pages, -7, 2**31 - 1])
    scene.batch.seq_lens[0] = 2**31 - 1
    scene.rows = [(request, visible * (request != 0)) for request, visible in scene.rows]
    assert_scores(shape, cache, scene, q, weights, plan.scores(cache, q, weights, scene.batch))
    slots = plan.select(cache, q, weights, scene.batch)
    assert plan.attend(cache, data.queries(shape, len(q)), slots)[-1].isfinite().all()


@cases("scores", [Shape(deterministic=True)])
@batches("draft2", *gpu_only("mixed"))
def test_repeats_bit_for_bit(rule, shape, lengths, new):
    plan, cache, scene, q, weights = setting(rule, shape, lengths, new)
    first = plan.scores(cache, q, weights, scene.batch)
    plan.scores(cache, -q, weights, scene.batch)
    assert_scores(BASE, cache, scene, q, weights, first)
    for _ in range(10 if ON_GPU else 1):
        assert torch.equal(first, plan.scores(cache, q, weights, scene.batch))
