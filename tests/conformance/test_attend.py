import pytest
import torch

from mla_dispatch import reference
from tests.conformance import data
from tests.conformance.rules import BASE, DEVICE, ON_GPU, Shape, cases, gpu_only, is_ours, plan_with, require
from tests.conformance.verdicts import ATTEND_ERROR, assert_attend

BF16 = Shape(dtype="bf16")
SHAPES = [
    BASE,
    BF16,
    Shape(heads=4, topk=192, page=16),
    Shape(heads=70 if ON_GPU else 19, topk=101, page=48, strided=True),
    Shape(rope=0),
    Shape(rope=0, padded=True),
    Shape(rope=0, dtype="bf16"),
    Shape(scales="arbitrary"),
    Shape(strided=True, dtype="bf16"),
    *gpu_only(
        *(Shape(heads=heads) for heads in (8, 32, 64, 128)),
        Shape(heads=128, dtype="bf16"),
        Shape(heads=64, topk=2176, page=256),
        Shape(strided=True),
        Shape(page=1),
        Shape(sm120_tiles=True),
        Shape(sm120_tiles=True, heads=128),
        Shape(sm120_tiles=True, dtype="bf16"),
    ),
]


def setting(rule, shape, tokens):
    """Full rows of distinct slots, in a cache where slot 0 and every slot that no row names are NaN."""
    require(rule, shape, tokens=tokens)
    plan, pages = plan_with(rule, shape), 4 * shape.topk // shape.page + 2
    cache = data.poisoned_cache(plan, shape, pages)
    live = 1 + torch.randperm(pages * shape.page - 1, device=DEVICE)[: 2 * shape.topk]
    data.fill_kv(cache, shape, live)
    slots = live[torch.rand(tokens, len(live), device=DEVICE).argsort(1)[:, : shape.topk]].int()
    return plan, cache, data.queries(shape, tokens), slots


def punch_holes(slots):
    topk = slots.shape[1]
    slots[1, :64] = -1
    slots[2] = -1
    slots[3, :-1] = -1
    slots[4, topk // 4 : 3 * topk // 4] = -1
    slots[5].masked_fill_(torch.rand(topk, device=DEVICE) < 0.7, -1)
    slots[6, 37:] = -1


@cases("attend", SHAPES)
def test_rows_with_holes_match_the_reference(rule, shape):
    plan, cache, q, slots = setting(rule, shape, 8)
    punch_holes(slots)
    assert_attend(shape, cache, q, slots, *plan.attend(cache, q, slots, return_lse=True))


@cases("attend", [BASE, *gpu_only(BF16, Shape(heads=128))])
@pytest.mark.parametrize("tokens", [1, 3, *gpu_only(40, 300)])
def test_token_counts(rule, shape, tokens):
    plan, cache, q, slots = setting(rule, shape, tokens)
    if tokens > 7:
        punch_holes(slots[-7:])
    assert_attend(shape, cache, q, slots, plan.attend(cache, q, slots))


@pytest.mark.gpu
@cases("attend", [BASE, BF16, Shape(heads=128)], where=lambda rule: rule.backend == "cuda")
def test_every_way_to_split_rows(rule, shape):
    plan, cache, q, slots = setting(rule, shape, 140)
    slots[3::5, 9:] = -1
    expected = reference.attend(cache.kv, q, slots, shape.spec.softmax_scale)[0].flatten(1)
    for tokens in range(1, len(q)):
        out = plan.attend(cache, q[:tokens], slots[:tokens]).flatten(1)
        assert ((out - expected[:tokens]).norm(dim=1) < ATTEND_ERROR * expected[:tokens].norm(dim=1)).all(), tokens


@cases("attend", [BASE, BF16, *gpu_only(Shape(heads=128))], where=is_ours)
def test_out_of_range_slots_are_skipped(rule, shape):
    tokens = 512 if shape.heads == 128 else 8  # attend_wide converts the rows of such a prompt first
    plan, cache, q, slots = setting(rule, shape, tokens)
    slots[:, 3:7] = data.ints([cache.num_pages * shape.page, 2**31 - 1, -2, -(2**31)])
    slots[2] = 2**30
    assert_attend(shape, cache, q, slots, *plan.attend(cache, q, slots, return_lse=True))


@cases("attend")
@pytest.mark.parametrize("tokens", [0, 8])
def test_padding_gives_zeros_whatever_its_query_holds(rule, shape, tokens):
    plan, cache, q, slots = setting(rule, shape, 8)
    out, lse = plan.attend(cache, q[:tokens] * torch.nan, slots[:tokens].fill_(-1), return_lse=True)
    assert torch.equal(out, out.new_zeros(tokens, shape.heads, 512))
    assert torch.equal(lse, lse.new_full((tokens, shape.heads), -torch.inf))


@cases("attend")
def test_logits_in_the_hundreds(rule, shape):
    plan, cache, q, slots = setting(rule, shape, 8)
    punch_holes(slots)
    assert_attend(shape, cache, q * 64, slots, *plan.attend(cache, q * 64, slots, return_lse=True))


@cases("attend")
def test_halves_merge_by_their_lse(rule, shape):
    plan, cache, q, slots = setting(rule, shape, 8)
    first = torch.arange(shape.topk, device=DEVICE) < shape.topk // 8
    halves = [plan.attend(cache, q, slots.where(keep, -1), return_lse=True) for keep in (first, ~first)]
    lse = torch.logaddexp(halves[0][1], halves[1][1])
    merged = sum(out * (part - lse).exp()[..., None] for out, part in halves)
    assert_attend(shape, cache, q, slots, merged.bfloat16(), lse)


@cases("attend")
@pytest.mark.parametrize("dense", [True, False])
def test_out_and_strided_arguments(rule, shape, dense):
    plan, cache, q, slots = setting(rule, shape, 8)
    out, lse = data.randn(8, shape.heads, 512), data.randn(8, shape.heads, dtype=torch.float32)
    if not dense:
        q, slots, out, lse = (t.transpose(0, 1).contiguous().transpose(0, 1) for t in (q, slots, out, lse))
    results = plan.attend(cache, q, slots, return_lse=True, out=(out, lse))
    assert results[0] is out
    assert results[1] is lse
    assert_attend(shape, cache, q, slots, out, lse)


@cases("attend", [Shape(deterministic=True)])
def test_repeats_bit_for_bit_and_results_are_the_callers_own(rule, shape):
    plan, cache, q, slots = setting(rule, shape, 8)
    first = plan.attend(cache, q, slots, return_lse=True)
    plan.attend(cache, -q, slots, return_lse=True)
    assert_attend(shape, cache, q, slots, *first)
    for _ in range(20 if ON_GPU else 1):
        assert all(map(torch.equal, first, plan.attend(cache, q, slots, return_lse=True)))
