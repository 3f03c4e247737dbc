"""What newer models ask of `attend` and `write`: V4's rows, sinks, a window, narrow lists and a query in halves."""

from dataclasses import dataclass, replace

import pytest
import torch

import mla_dispatch as md
from mla_dispatch import reference
from tests.conformance import data
from tests.conformance.models import GLM_FLASH, HY4, V4
from tests.conformance.rules import BASE, DEVICE, ON_GPU, Shape, cases, gpu_only, is_ours, plan_with, require
from tests.conformance.test_attend import punch_holes
from tests.conformance.verdicts import assert_attend, expected_kv_rows

V4_BF16 = replace(V4, dtype="bf16")
OTHER_PAGES = replace(V4, other_pages=True)
EVERY_KIND = [
    V4,
    V4_BF16,
    replace(HY4, window=V4.window, topk=V4.topk),
    *gpu_only(
        *(replace(V4, heads=heads) for heads in (16, 32, 64, 128)),
        replace(V4_BF16, heads=64),
        replace(HY4, heads=64, window=192, scales="arbitrary"),
        replace(HY4, dtype="bf16"),
    ),
]


@dataclass
class Layer:
    shape: Shape
    plan: md.Plan
    far: md.Cache
    q: torch.Tensor
    slots: torch.Tensor
    sink: torch.Tensor | None
    window: tuple | None

    def attend(self, q=None):
        extras = {"sink": self.sink, "window": self.window}
        return self.plan.attend(self.far, self.q if q is None else q, self.slots, return_lse=True, **extras)

    def verify(self, q=None):
        assert_attend(self.shape, self.far, self.q, self.slots, *self.attend(q), sink=self.sink, window=self.window)


def pool_and_lists(plan, shape, page_size, tokens, width):
    """Slot 0, and every slot that no list names, is NaN."""
    pages = 4 * width // page_size + 2
    pool = data.poisoned_pool(plan, shape, pages, page_size)
    live = 1 + torch.randperm(pages * page_size - 1, device=DEVICE)[: 2 * width]
    data.fill_kv(pool, shape, live)
    return pool, live[torch.rand(tokens, len(live), device=DEVICE).argsort(1)[:, :width]].int()


def layer_of(rule, shape, tokens=8, pages=(64, 256)):
    require(rule, shape, tokens=tokens)
    plan = plan_with(rule, shape)
    far, slots = pool_and_lists(plan, shape, pages[0], tokens, shape.topk)
    window = pool_and_lists(plan, shape, pages[1], tokens, shape.window) if shape.window else None
    sink = data.randn(shape.heads, dtype=torch.float32) * 3 + 5 if shape.sinks else None
    return Layer(shape, plan, far, data.queries(shape, tokens), slots, sink, window)


@cases("attend", EVERY_KIND)
@pytest.mark.parametrize("tokens", [8, *gpu_only(1, 40, 300)])
def test_two_pools_and_a_sink_share_one_softmax(rule, shape, tokens):
    layer = layer_of(rule, shape, tokens)
    if tokens > 7:
        punch_holes(layer.slots)
        if layer.window:
            layer.window[1][[0, 2]] = -1
            layer.window[1][3, 5:] = -1
    layer.verify()


@cases("attend", [OTHER_PAGES, replace(OTHER_PAGES, strided=True), *gpu_only(replace(OTHER_PAGES, heads=64))])
@pytest.mark.parametrize("pages", [(2, 256), (256, 2), *gpu_only((128, 32), (6, 48))], ids=str)
def test_pages_of_any_size(rule, shape, pages):
    layer_of(rule, shape, 3, pages).verify()


@cases("attend", [V4, *gpu_only(replace(V4, heads=64))])
def test_sinks_at_the_extremes_and_left_out(rule, shape):
    layer = layer_of(rule, shape, 3)
    layer.sink[:6] = torch.tensor([-torch.inf, -1e4, 80, 1e4, torch.inf, 0])
    out, lse = layer.attend()
    assert not out[:, 3:5].any()
    layer.sink[4] = 1e4  # the reference cannot take an infinite logit
    assert_attend(shape, layer.far, layer.q, layer.slots, out, lse, sink=layer.sink, window=layer.window)
    replace(layer, sink=None, window=None).verify()


@cases("attend", [BASE, V4, *gpu_only(replace(V4, heads=64), Shape(heads=128))])
@pytest.mark.parametrize("width", [0, 1, 67, *gpu_only(130, 256)])
def test_lists_narrower_than_planned(rule, shape, width):
    layer = layer_of(rule, shape, 3)
    window = layer.window and (layer.window[0], layer.window[1][:, : width % 29 + 1])
    replace(layer, slots=layer.slots[:, :width], window=window).verify()


@cases(
    "attend",
    [
        replace(V4, index_heads=0, ratio=128, page=2, topk=8192 if ON_GPU else 200, heads=heads)
        for heads in (8, *gpu_only(64))
    ],
)
def test_every_entry_of_a_long_context(rule, shape):
    layer = layer_of(rule, shape, 2, (2, 64))
    layer.slots[1, 3:] = -1
    layer.verify()


@cases("attend", [replace(V4, index_heads=0, ratio=1, topk=0, other_pages=True)])
def test_a_layer_with_only_a_window(rule, shape):
    plan, sink = plan_with(rule, shape), data.randn(shape.heads, dtype=torch.float32)
    (near, slots), q = pool_and_lists(plan, shape, 256, 3, shape.window), data.queries(shape, 3)
    out = plan.attend(near, q, slots, sink=sink)
    assert_attend(shape, near, q, slots, out, sink=sink)
    assert torch.equal(out, plan.attend(near, q, None, sink=sink, window=(near, slots)))


@cases("attend", [BASE, V4, *gpu_only(V4_BF16, Shape(heads=128), Shape(dtype="bf16"), replace(V4, heads=64))])
def test_a_query_in_halves(rule, shape):
    layer = layer_of(rule, shape, 3)
    latent = layer.q[..., : shape.latent].transpose(0, 1).contiguous().transpose(0, 1)
    rope = torch.cat([layer.q * torch.nan, layer.q], 2)[..., -shape.rope :]
    layer.verify((latent, rope))


@cases("attend", [V4], where=is_ours)
def test_slots_outside_either_pool_are_skipped(rule, shape):
    layer = layer_of(rule, shape, 3)
    for pool, slots in ((layer.far, layer.slots), layer.window):
        slots[:, 3:7] = data.ints([pool.num_pages * pool.kv.shape[1], 2**31 - 1, -2, -(2**31)])
    layer.verify()


@cases("write", [OTHER_PAGES, replace(OTHER_PAGES, strided=True), replace(V4_BF16, other_pages=True)])
@pytest.mark.parametrize("page", [2, 64, 256])
def test_v4_rows_are_written_byte_for_byte(rule, shape, page):
    plan = plan_with(rule, shape)
    pool, (latent, rope, _) = data.poisoned_pool(plan, shape, 9, page), data.new_tokens(shape, 12)
    latent[0], latent[1, :64], latent[2, 64:128] = 0, 1e-6, latent[2, 64:128] * 1e20
    slots = torch.randperm(9 * page, device=DEVICE)[:12]
    slots[3] = -1
    plan.write(pool, latent, rope, None, slots)
    regions = data.v4_regions(pool.kv) if shape.dtype == "fp8" else [pool.kv.view(torch.uint8)]
    stored = torch.cat([region.flatten(0, 1) for region in regions], 1)
    expected = torch.full_like(stored, data.POISON)
    expected[slots[slots >= 0]] = expected_kv_rows(shape, latent, rope)[slots >= 0]
    assert torch.equal(stored, expected)


@cases("write", [GLM_FLASH])
def test_the_token_that_completes_a_group_stores_its_key(rule, shape):
    plan = plan_with(rule, shape)
    together, apart = (plan.allocate_cache(3) for _ in range(2))
    (latent, _, keys), slots = data.new_tokens(shape, 7), data.ints([62, 63, 128, 129, 130, 131, -1])
    plan.write(together, latent, None, keys, slots)
    plan.write(apart, latent, None, None, slots)
    plan.write(apart, None, None, keys[[1, 5]], data.ints([15, 32]))
    stored = reference.read_index(together.index, torch.arange(3, device=DEVICE))
    assert stored.any(1).nonzero().flatten().tolist() == [15, 32]
    assert torch.equal(stored[[15, 32]], reference.round_index_query(keys[[1, 5]]))
    assert torch.equal(together.kv, apart.kv)
    assert torch.equal(together.index, apart.index)
