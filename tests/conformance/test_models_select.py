"""The newer rules of selection: compressed entries, groups, forced tokens and candidate blocks."""

from dataclasses import replace

import pytest
import torch

import mla_dispatch as md
from mla_dispatch import reference
from tests.conformance import data
from tests.conformance.models import GLM_FLASH, HY4_FLASH, LONGCAT, V4, V41, long_enough
from tests.conformance.rules import BASE, DEVICE, ON_GPU, cases, gpu_only, is_ours, plan_with, require
from tests.conformance.verdicts import assert_scores, assert_select, assert_top_k, favouring, sample

RULES = [V4, GLM_FLASH, HY4_FLASH, LONGCAT]
KINDS = pytest.mark.parametrize("new", [1, 3, [70 if ON_GPU else 6, 0, 5, 2, 4, 1]], ids=["decode", "draft", "ragged"])


def scene_for(rule, shape, new):
    """Rows past the budget, at it, and before the first key."""
    full = shape.topk * shape.ratio // shape.group
    scene = data.requests(shape, [long_enough(shape), 0, full + 2, 9, 5, 1], new)
    require(rule, shape, scene.batch.kind, len(scene.rows))
    return scene


def scores_for(shape, scene):
    """With many ties, and with columns past a row's end that would win."""
    width = scene.table.shape[1] * shape.page // shape.group
    seen = torch.arange(width, device=DEVICE) < data.ints([shape.keys_seen(n) for _, n in scene.rows])[:, None]
    return data.randn(len(scene.rows), width).float().where(seen, torch.inf)


def assert_positions(shape, scene, slots, positions):
    for token in sample(len(slots)):
        expected = reference.slots_of(scene.pages_of(token), positions[token].long().clamp(min=0), shape.page)
        assert torch.equal(slots[token].long(), expected.where(positions[token] >= 0, -1))


@cases("scores", [V4, GLM_FLASH, HY4_FLASH, *gpu_only(replace(GLM_FLASH, page=256), replace(V41, blocks=0))])
@KINDS
def test_scores_of_fewer_keys_than_tokens(rule, shape, new):
    scene, plan = scene_for(rule, shape, new), plan_with(rule, shape)
    cache, (q, weights) = data.cache_for(plan, shape, scene), data.index_queries(shape, len(scene.rows))
    assert_scores(shape, cache, scene, q, weights, plan.scores(cache, q, weights, scene.batch))


@cases("top_k", RULES)
@KINDS
def test_each_rule_is_exact(rule, shape, new):
    scene = scene_for(rule, shape, new)
    scores = scores_for(shape, scene)
    assert_top_k(shape, scene, scores, plan_with(rule, shape).top_k(scores, scene.batch))


@pytest.mark.gpu
@cases("top_k", RULES)
def test_each_rule_on_long_rows(rule, shape):
    scene = data.requests(shape, [130_813, 70002])
    scores = scores_for(shape, scene)
    assert_top_k(shape, scene, scores, plan_with(rule, shape).top_k(scores, scene.batch))


@cases("top_k", [LONGCAT], where=is_ours)
def test_forced_tokens_beat_any_score(rule, shape):
    scene = data.requests(shape, [long_enough(shape)] * 2)
    scores = scores_for(shape, scene).fill_(-torch.inf)
    scores[:, shape.first : long_enough(shape) - shape.last] = torch.tensor([[torch.inf], [torch.nan]], device=DEVICE)
    assert_top_k(shape, scene, scores, plan_with(rule, shape).top_k(scores, scene.batch))


@cases("top_k", [BASE, *RULES])
def test_positions_come_with_their_slots(rule, shape):
    scene = scene_for(rule, shape, 2)
    plan = plan_with(rule, shape, score_bytes=1 << 20 if ON_GPU else 1 << 14, max_context=long_enough(shape) + 600)
    cache, (q, weights) = data.cache_for(plan, shape, scene), data.index_queries(shape, len(scene.rows))
    slots, positions = plan.select(cache, q, weights, scene.batch, return_positions=True)
    assert_select(shape, cache, scene, q, weights, slots)
    assert_positions(shape, scene, slots, positions)
    assert torch.equal(plan.slots_at(positions, scene.batch), slots)


@cases("top_k", [BASE, *RULES])
def test_a_graphs_cap_acts_as_a_narrower_table(rule, shape):
    shape, pages = replace(shape, deterministic=True), 5 + long_enough(shape) // shape.ratio * shape.group // shape.page
    require(rule, shape, tokens=6)
    spanned = pages * shape.page * (shape.ratio // shape.group)
    scene, plan = data.requests(shape, [spanned + 9, spanned + 1], 3), plan_with(rule, shape)
    scores, lengths = scores_for(shape, scene), scene.batch.seq_lens
    expected = plan.top_k(scores, md.Batch.decode(scene.table[:, :pages], lengths, 3))
    scene.batch.most_seen = data.ints([spanned + shape.ratio // shape.group - 1])
    assert torch.equal(plan.top_k(scores, scene.batch).sort(1).values, expected.sort(1).values)


@cases("scores top_k", [BASE, V4], kind="ragged")
def test_query_lengths_on_the_device(rule, shape):
    new = [4, 0, 1, 2, 3, 1]
    scene, plan = scene_for(rule, shape, new), plan_with(rule, shape)
    batch = md.Batch.ragged(scene.table, scene.batch.seq_lens, data.ints(new), num_tokens=sum(new) + 3)
    scene.rows += [(0, 0)] * 3
    cache, (q, weights) = data.cache_for(plan, shape, scene), data.index_queries(shape, len(scene.rows))
    assert_select(shape, cache, scene, q, weights, plan.select(cache, q, weights, batch))


def entries_of(blocks, keys):
    return torch.isin(torch.arange(keys, device=DEVICE) // 8, blocks.long())


@cases("top_k", [V41])
@KINDS
def test_candidates_are_the_best_blocks_and_the_newest(rule, shape, new):
    scene, plan = scene_for(rule, shape, new), plan_with(rule, shape)
    cache, (q, weights) = data.cache_for(plan, shape, scene), data.index_queries(shape, len(scene.rows))
    slots, blocks = plan.select(cache, q, weights, scene.batch, return_candidates=True)
    assert_select(shape, cache, scene, q, weights, slots)
    scores = plan.scores(cache, q, weights, scene.batch)
    for token in sample(len(q)):
        row = scores[token, : shape.keys_seen(scene.rows[token][1])]
        maxima = torch.nn.functional.pad(row, (0, -len(row) % 8), value=-torch.inf).reshape(-1, 8).amax(1)
        numbers = torch.arange(len(maxima), device=DEVICE)
        assert reference.is_right_selection(maxima, 0, numbers, 1, blocks[token], shape.blocks, last=1), token


@cases("scores", [V41, *gpu_only(replace(V41, ratio=1, page=256))], kind="candidates")
@KINDS
def test_later_layers_pick_inside_their_candidates(rule, shape, new):
    scene, plan = data.requests(shape, [long_enough(shape), 0, 300, 9, 5, 1], new), plan_with(rule, shape)
    cache, (q, weights) = data.cache_for(plan, shape, scene), data.index_queries(shape, len(scene.rows))
    every = long_enough(shape) // shape.ratio // 8 + 3  # with some that no token sees
    blocks = (torch.rand(len(q), every, device=DEVICE).argsort(1)[:, : shape.blocks] - 1).int()
    slots, positions = plan.select(cache, q, weights, scene.batch, candidates=blocks, return_positions=True)
    assert_positions(shape, scene, slots, positions)
    for token in sample(len(q)):
        keys, pages = shape.keys_seen(scene.rows[token][1]), scene.pages_of(token)
        allowed = entries_of(blocks[token], keys)
        scores = reference.score_row(cache.index, pages, keys, q[token], weights[token]) if keys else allowed.double()
        chosen = torch.isin(torch.arange(keys, device=DEVICE), positions[token].long())
        row, picks = favouring(chosen, scores).where(allowed, -torch.inf), min(shape.topk, int(allowed.sum()))
        assert reference.is_right_selection(row, keys, pages, shape.page, slots[token], picks), token


@cases("scores", where=is_ours)
@KINDS
def test_a_nan_in_a_query_or_key_gives_nan_scores(rule, shape, new):
    scene, plan = scene_for(rule, shape, new), plan_with(rule, shape)
    cache, (q, weights) = data.cache_for(plan, shape, scene), data.index_queries(shape, len(scene.rows))
    token = next(token for token, (request, _) in enumerate(scene.rows) if request == 2)
    q[token, 5, 77] = torch.nan
    cache.index.flatten(1)[scene.table[0, 1], 3 * 128 + 9] = 0x7F
    scores = plan.scores(cache, q, weights, scene.batch)
    assert scores[token, : scene.rows[token][1]].isnan().all()
    assert scores[0, : scene.rows[0][1]].isnan().nonzero().flatten().tolist() == [67]
