"""Whole steps at the sizes of real models, pools and contexts."""

import gc

import pytest
import torch

from mla_dispatch.facts import OPS
from tests.conformance import data
from tests.conformance.rules import BASE, DEVICE, Shape, cases, op_of, plan_with, require
from tests.conformance.verdicts import assert_attend, assert_scores, assert_select, assert_top_k, assert_written

pytestmark = pytest.mark.gpu

CONTEXTS = [100, 2048, 2049, 8192, 32768, 131072]
MIB = 1 << 20


def check_op(rule, shape, plan, cache, scene):
    """Runs a step as far as the rule's op, and checks that op."""
    op, tokens = op_of(rule), len(scene.rows)
    if op == "write":
        new, slots = data.new_tokens(shape, 8), scene.slots[:8]
        plan.write(cache, *new, slots)
        return assert_written(shape, cache, *new, slots, rest_is_poison=False)
    q, weights = data.index_queries(shape, tokens)
    scores = plan.scores(cache, q, weights, scene.batch)
    if op == "scores":
        return assert_scores(shape, cache, scene, q, weights, scores)
    slots = plan.select(cache, q, weights, scene.batch)
    if op == "top_k":
        return assert_top_k(shape, scene, scores, slots)
    q = data.queries(shape, tokens)
    return assert_attend(shape, cache, q, slots, *plan.attend(cache, q, slots, return_lse=True))


def check_contexts(rule, shape, lengths, **options):
    require(rule, shape, tokens=len(lengths))
    plan, scene = plan_with(rule, shape, **options), data.requests(shape, lengths, spare_columns=0)
    check_op(rule, shape, plan, data.cache_for(plan, shape, scene), scene)


@cases("attend", [Shape(heads=heads, dtype=dtype) for heads in (8, 16, 64, 128) for dtype in ("fp8", "bf16")])
def test_attend_over_heads_and_contexts(rule, shape):
    check_contexts(rule, shape, CONTEXTS)


@cases("scores top_k", [BASE, Shape(index_heads=32)])
def test_indexer_over_contexts(rule, shape):
    check_contexts(rule, shape, CONTEXTS)


@cases("scores top_k attend")
def test_decode_at_a_million_positions(rule, shape):
    check_contexts(rule, shape, [1 << 20, 5000], max_context=1 << 20)


@cases(" ".join(OPS), [Shape(strided=True), BASE, Shape(dtype="bf16")])
def test_slots_past_two_gib(rule, shape):
    """Strided pages take the indexer's offsets past 2 GiB too, and bf16 the element offsets past 2**31."""
    plan = plan_with(rule, shape)
    scene = data.requests(shape, [5000, 100], first_page=60_000)
    check_op(rule, shape, plan, data.cache_for(plan, shape, scene), scene)


@cases("scores")
def test_dense_index_pages_past_two_gib(rule, shape):
    plan, scene = plan_with(rule, shape), data.requests(shape, [5000, 100], first_page=260_000)
    cache = plan.wrap_cache(None, torch.full((scene.pages, 64, 132), data.POISON, dtype=torch.uint8, device=DEVICE))
    data.fill_index(cache, shape, scene.slots)
    check_op(rule, shape, plan, cache, scene)


@cases("scores top_k", kind="ragged")
def test_long_prefill_selects_within_512_mib(rule, shape):
    tokens, context = 8192, 300_000
    scene = data.requests(shape, [context], [tokens], spare_columns=0)
    q, weights = data.index_queries(shape, tokens)
    gc.collect()  # or an earlier test's plan may be freed meanwhile
    start = torch.cuda.memory_allocated()
    plan = plan_with(rule, shape, max_tokens=tokens, max_context=context, score_bytes=128 * MIB)
    held = torch.cuda.memory_allocated() - start
    assert abs(held - plan.workspace_bytes) < 4 * MIB
    cache = data.cache_for(plan, shape, scene)
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    slots = plan.select(cache, q, weights, scene.batch)
    assert held + torch.cuda.max_memory_allocated() - start <= 512 * MIB
    assert_select(shape, cache, scene, q, weights, slots, tokens=[0, 110, 111, 112, 5000, 8191])
