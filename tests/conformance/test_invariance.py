"""Under `batch_invariant`, a token has the same bits alone, in any batch, and in prefill, draft or decode."""

from dataclasses import replace

import pytest
import torch

import mla_dispatch as md
from tests.conformance import data
from tests.conformance.models import GLM_FLASH, V4, long_enough
from tests.conformance.rules import BASE, ON_GPU, cases, gpu_only, plan_with
from tests.conformance.test_models_attend import layer_of
from tests.conformance.verdicts import assert_select

PLAIN, COMPRESSED, GROUPED = (replace(shape, invariant=True) for shape in (BASE, V4, GLM_FLASH))
PROMPT = 300 if ON_GPU else 5


def ways_to_batch(scene):
    """(batch, the rows of the whole prefill that it holds). Request 0 is the prompt."""
    table, lengths = scene.table, scene.batch.seq_lens
    ends = [PROMPT + 2 * other for other in range(len(lengths))]
    yield md.Batch.decode(table[:1], lengths[:1]), [PROMPT - 1]
    yield md.Batch.decode(table.flip(0), lengths.flip(0)), [end - 1 for end in reversed(ends)]
    yield md.Batch.decode(table, lengths, 2), [row for end in ends for row in (end - 2, end - 1)]
    yield md.Batch.decode(table[:1, :-1], lengths[:1] - 1, 4), list(range(PROMPT - 5, PROMPT - 1))
    yield md.Batch.ragged(table[:1], lengths[:1] - 2, [3]), list(range(PROMPT - 5, PROMPT - 2))


@cases("scores top_k", [PLAIN, COMPRESSED, *gpu_only(GROUPED)])
def test_scores_and_picks(rule, shape):
    lengths = [long_enough(shape), 70, *gpu_only(100_000, *[3000] * 150)]
    scene, plan = (
        data.requests(shape, lengths, [PROMPT] + [2] * (len(lengths) - 1)),
        plan_with(rule, shape, max_tokens=1024),
    )
    cache, (q, weights) = data.cache_for(plan, shape, scene), data.index_queries(shape, len(scene.rows))
    scores, slots = plan.scores(cache, q, weights, scene.batch), plan.select(cache, q, weights, scene.batch)
    assert_select(shape, cache, scene, q, weights, slots)
    for batch, rows in ways_to_batch(scene):
        again = plan.scores(cache, q[rows], weights[rows], batch)
        assert torch.equal(again, scores[rows, : again.shape[1]]), batch.kind
        assert torch.equal(plan.select(cache, q[rows], weights[rows], batch), slots[rows]), batch.kind


@cases(
    "attend",
    [
        PLAIN,
        COMPRESSED,
        *gpu_only(*(replace(PLAIN, heads=heads) for heads in (8, 32, 64, 128))),
        *gpu_only(replace(PLAIN, dtype="bf16"), replace(PLAIN, dtype="bf16", heads=128), replace(COMPRESSED, heads=64)),
    ],
)
def test_attention(rule, shape):
    layer = layer_of(rule, shape, PROMPT)
    layer.slots[:2, 70:] = -1
    layer.verify()
    whole = layer.attend()
    for rows, width in [
        (slice(3, 4), None),
        (slice(0, 2), 70),
        *gpu_only(*((slice(5, n), None) for n in (13, 45, 140))),
    ]:
        window = layer.window and (layer.window[0], layer.window[1][rows])
        part = replace(layer, q=layer.q[rows], slots=layer.slots[rows, :width], window=window).attend()
        assert all(torch.equal(mine, of_all[rows]) for mine, of_all in zip(part, whole, strict=True)), rows


@pytest.mark.parametrize("heads", [8, *gpu_only(16, 64, 128)])
def test_the_plans_own_choice_is_one_kernel_for_each_op(heads):
    plan = md.plan(replace(BASE, heads=heads).spec, "fp8", device=data.DEVICE, max_tokens=4096, batch_invariant=True)
    routes = plan._decision.routes
    assert {len(bands) for bands in routes.values()} == {1}
    assert len({bands[0].rule.id for route, bands in routes.items() if route.startswith("scores")}) == 1
