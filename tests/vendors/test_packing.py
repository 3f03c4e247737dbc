"""The Triton glue around vendor kernels against its torch twin, which the contract tests check."""

import pytest
import torch

from mla_dispatch.backends.packing import Packer, TritonPacker, slot_cleaner
from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.workspace import Workspace
from mla_dispatch.problem import Problem
from tests.vendors.cases import spec_of

pytest.importorskip("triton")
pytestmark = pytest.mark.parametrize(("topk", "width"), [(100, 128), (2048, 2048), (1100, 2176)])

PAGES = 5


def binding(device, topk, use_triton):
    return Binding(Problem(spec_of(topk=topk), "fp8_ds_mla"), device, None, None, Workspace(device), use_triton)


def case(device, topk):
    torch.manual_seed(topk)
    kv = torch.randint(0, 256, (PAGES, 64, 656), dtype=torch.uint8, device=device)
    kv[0, 0, 500:520] = 0xFF
    slots = torch.randint(-100, 500, (4, topk), dtype=torch.int32, device=device)
    slots[1], slots[2] = -1, 7
    return kv, slots


def test_cleaning(device, topk, width):
    kv, slots = case(device, topk)
    expected = torch.full((4, width), -1, dtype=torch.int32, device=device)
    expected[:, :topk] = slots.where((slots >= 0) & (slots < PAGES * 64), -1)
    for use_triton in (False, True):
        assert torch.equal(slot_cleaner(binding(device, topk, use_triton), width)(kv, slots), expected)


@pytest.mark.parametrize(("guard", "with_lse"), [(True, True), (False, True), (True, False)])
def test_packing(device, topk, width, guard, with_lse):
    seen = []
    for kind in (Packer, TritonPacker):
        kv, slots = case(device, topk)
        out, lse = torch.randn(4, 8, 512, device=device).bfloat16(), torch.randn(4, 8, device=device)
        before, packer = kv.clone(), kind(binding(device, topk, True), width, guard)
        packed = packer.pack(kv, slots)
        during = kv.clone()
        packer.finish(kv, packed, out, lse if with_lse else None)
        assert torch.equal(kv, before)
        assert during[0, 0, :512].view(torch.float8_e4m3fn).float().isfinite().all() == guard
        seen.append((*packed[:3], during, out, lse))
    torch.testing.assert_close(*seen)
