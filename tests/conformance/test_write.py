import pytest
import torch

from tests.conformance import data
from tests.conformance.rules import DEVICE, Shape, cases, gpu_only, plan_with
from tests.conformance.verdicts import assert_written

SHAPES = [
    Shape(),
    Shape(dtype="bf16"),
    Shape(rope=0),
    Shape(rope=0, padded=True),
    Shape(rope=0, padded=True, dtype="bf16"),
    Shape(strided=True),
    Shape(strided=True, dtype="bf16", page=16),
    Shape(page=1),
    Shape(page=48),
    Shape(page=256),
    Shape(index_dtype="fp4"),
]


def awkward_tokens(shape, count):
    """Random tokens, led by zeros, tiny and huge values, and a largest value that is a power of two of 448."""
    latent, rope, keys = data.new_tokens(shape, count)
    for values in (latent, keys):
        values[0] = 0
        values[1] *= 1e-7
        values[2] *= 1e6
        values[3, 5] = -448 / 32
        values[4, :64] = 0
    return latent, rope, keys


@cases("write", SHAPES)
def test_bytes_are_exact_and_nothing_else_changes(rule, shape):
    plan, pages = plan_with(rule, shape), 3 + 32 // shape.page
    cache, tokens = data.poisoned_cache(plan, shape, pages), awkward_tokens(shape, 13)
    slots = torch.randperm(pages * shape.page, device=DEVICE)[:13]
    slots[6], slots[8], slots[9], slots[10] = -1, pages * shape.page, 2**40 + 1, -(2**32) + 1
    plan.write(cache, *tokens, slots)
    assert_written(shape, cache, *tokens, slots)
    if shape.strided:
        gaps = torch.empty(0, dtype=torch.uint8, device=DEVICE).set_(cache.kv.untyped_storage()).view(pages, -1)
        assert (gaps[:, :16] == data.POISON).all()
        assert (gaps[:, -32:] == data.POISON).all()


@cases("write")
@pytest.mark.parametrize("count", [1, 7, *gpu_only(500)])
def test_int32_slots_and_strided_inputs(rule, shape, count):
    plan = plan_with(rule, shape)
    cache, fused = data.poisoned_cache(plan, shape, 8), data.randn(count, 707)
    tokens = fused[:, 1:513], fused[:, 513:577], fused[:, 579:]
    slots = torch.randperm(512, device=DEVICE).int().repeat_interleave(2)[: 2 * count : 2]
    plan.write(cache, *tokens, slots)
    assert_written(shape, cache, *tokens, slots)


@cases("write")
@pytest.mark.parametrize("part", ["kv", "index"])
def test_one_cache_alone(rule, shape, part):
    plan = plan_with(rule, shape)
    cache, (latent, rope, keys) = data.poisoned_cache(plan, shape, 2), data.new_tokens(shape, 3)
    tokens = (latent, rope, None) if part == "kv" else (None, None, keys)
    plan.write(cache, *tokens, data.ints([0, 127, 64]))
    assert_written(shape, cache, *tokens, data.ints([0, 127, 64]))


@cases("write")
@pytest.mark.parametrize("count", [0, 3])
def test_padding_writes_nothing(rule, shape, count):
    plan = plan_with(rule, shape)
    cache, tokens = data.poisoned_cache(plan, shape, 2), data.new_tokens(shape, count)
    plan.write(cache, *(values * torch.nan for values in tokens), data.ints([-1] * count))
    assert (cache.kv == data.POISON).all()
    assert (cache.index == data.POISON).all()
