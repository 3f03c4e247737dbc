import pytest
import torch

from mla_dispatch import reference
from tests.conformance import data
from tests.conformance.batches import LONG, batches
from tests.conformance.rules import DEVICE, ON_GPU, TOPK, Shape, cases, gpu_only, is_ours, plan_with, require
from tests.conformance.verdicts import assert_top_k

SHAPES = [
    Shape(topk=192, page=16),
    Shape(topk=1, page=1),
    Shape(topk=101, page=48),
    *gpu_only(Shape(topk=2176, page=256), Shape(topk=8192), Shape(sm120_tiles=True)),
]
# Each maps standard normal values to scores.
SPREADS = {
    "normal": lambda x: x,
    "narrow_band": lambda x: 1 + x * 1e-5,
    "last_bits": lambda x: 1 + (x.abs() * 2).floor() * 2.0**-23,
    "all_equal": torch.zeros_like,
    "mostly_zero": lambda x: (x - 2.5).relu(),
    "signed_zeros": lambda x: torch.where(x > 2.5, x, x * 0),
    "negative": lambda x: -x.abs() - 3,
    "infinite": lambda x: torch.where(x > 2.5, torch.inf, torch.where(x < 2, -torch.inf, x)),
    "subnormal": lambda x: x * 1e-41,
    "every_exponent": lambda x: x.sign() * (x * 20).exp(),
    "rising": lambda x: x.sort().values,
}


def setting(rule, shape, lengths, new=1, spread="normal", strided=False):
    """Scores whose columns past a row's length would win, if they were read."""
    scene = data.requests(shape, lengths, new, strided=strided)
    require(rule, shape, tokens=max(1, len(scene.rows)))
    width = scene.table.shape[1] * shape.page
    scores = SPREADS[spread](data.randn(len(scene.rows), width, dtype=torch.float32))
    columns = torch.arange(width, device=DEVICE)
    seen = columns < data.ints([visible for _, visible in scene.rows])[:, None]
    return plan_with(rule, shape), scene, scores.where(seen, torch.where(columns % 2 == 0, torch.inf, torch.nan))


@cases("top_k")
@batches()
def test_batches_are_exact(rule, shape, lengths, new):
    plan, scene, scores = setting(rule, shape, lengths, new)
    assert_top_k(shape, scene, scores, plan.top_k(scores, scene.batch))


@cases("top_k", SHAPES)
def test_shapes_are_exact(rule, shape):
    plan, scene, scores = setting(rule, shape, [LONG, shape.topk + 1, 0, 3], 2)
    assert_top_k(shape, scene, scores, plan.top_k(scores, scene.batch))


@cases("top_k")
@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize("lengths", [[LONG, TOPK + 9], *gpu_only([131000, 40000], [30000] * 150)], ids=max)
def test_clustered_scores_are_exact(rule, shape, spread, lengths):
    plan, scene, scores = setting(rule, shape, lengths, spread=spread)
    assert_top_k(shape, scene, scores, plan.top_k(scores, scene.batch))


@cases("top_k", [Shape(deterministic=True)])
@pytest.mark.parametrize("spread", ["normal", "last_bits", "all_equal", "signed_zeros"])
def test_the_lower_position_wins_a_tie_every_time(rule, shape, spread):
    plan, scene, scores = setting(rule, shape, [LONG, TOPK + 9, *gpu_only(131000)], spread=spread)
    slots = plan.top_k(scores, scene.batch)
    for token, (_, visible) in enumerate(scene.rows):
        best = (scores[token, :visible] + 0.0).argsort(descending=True, stable=True)[: shape.topk]
        expected = reference.slots_of(scene.pages_of(token), best, shape.page)
        assert torch.equal(slots[token].long().sort().values, expected.sort().values)
    for _ in range(10 if ON_GPU else 1):
        assert torch.equal(slots, plan.top_k(scores, scene.batch))


@cases("top_k")
@batches("draft2", "mixed")
def test_misaligned_scores_strided_tables_and_out(rule, shape, lengths, new):
    plan, scene, scores = setting(rule, shape, lengths, new, strided=True)
    scores = torch.nn.functional.pad(scores, (1, 2), value=torch.inf)[:, 1 : 1 + LONG]
    before, out = scores.clone(), torch.full((len(scores), shape.topk), 7, dtype=torch.int32, device=DEVICE)
    assert plan.top_k(scores, scene.batch, out=out) is out
    assert_top_k(shape, scene, before, out)
    torch.testing.assert_close(scores, before, rtol=0, atol=0, equal_nan=True)


@cases("top_k", where=is_ours)
def test_out_of_range_lengths_stop_at_the_scores_width(rule, shape):
    plan, scene, scores = setting(rule, shape, [LONG, LONG])
    scene.batch.seq_lens.copy_(data.ints([2**31 - 1, LONG + 1]))
    assert_top_k(shape, scene, scores, plan.top_k(scores[:, :LONG], scene.batch))


@cases("top_k", where=is_ours)
def test_nan_scores_still_give_distinct_visible_slots(rule, shape):
    plan, scene, scores = setting(rule, shape, [LONG, LONG])
    scores[0], scores[1, ::3] = torch.nan, -torch.nan
    assert_top_k(shape, scene, torch.zeros_like(scores), plan.top_k(scores, scene.batch))
