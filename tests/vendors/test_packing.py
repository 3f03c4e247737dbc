"""The Triton steps around vendor kernels against their torch twins, which the contract tests check."""

import math
from dataclasses import replace

import pytest
import torch

from mla_dispatch import reference
from mla_dispatch.backends.flashinfer_ops import _own_attention
from mla_dispatch.backends.packing import Outcome, packer_for
from mla_dispatch.backends.paging import pager_for
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.ops.attend import AttendArgs
from mla_dispatch.ops.binding import Binding
from mla_dispatch.problem import Problem
from tests.kernels.bindings import binding_for
from tests.vendors.cases import spec_of

pytest.importorskip("triton")


def twins(make, device, index_format="fp8", options=(), **spec):
    torch.manual_seed(0)
    problem = Problem(spec_of(**spec), "bf16", index_format)
    return [make(Binding(problem, device, None, None, None, use_triton), *options) for use_triton in (False, True)]


def slot_rows(width, device):
    slots = torch.randint(-100, 500, (4, width), dtype=torch.int32, device=device)
    slots[1], slots[2] = -1, 7
    return slots


@pytest.mark.parametrize(
    ("latent", "heads", "given", "width", "near", "options"),
    [
        (512, 16, 2100, 2176, 0, (1, False, False)),
        (512, 5, 300, 320, 0, (64, False, False)),
        (512, 16, 1, 128, 0, (1, True, False)),
        (448, 12, 100, 128, 70, (1, False, False)),
        (448, 16, 100, 128, 70, (1, True, True)),
    ],
)
def test_packing(device, latent, heads, given, width, near, options):
    in_torch, in_triton = twins(packer_for, device, options=options, kv_lora_rank=latent)
    kv, q = torch.empty(5, 64, 1, device=device), torch.randn(heads, 4, latent + 64, device=device).bfloat16()
    q, sink = q.transpose(0, 1), torch.randn(heads, device=device)
    args = AttendArgs(kv, q.contiguous() if heads == 16 else q, slot_rows(given, device), sink=sink)
    if near:
        args.q, args.q_rope = q.split([latent, 64], 2)
        args.window_kv, args.window_slots = kv[:2], slot_rows(near, device)
    packed = in_triton.pack(args, 16, width, 128)
    torch.testing.assert_close(packed, in_torch.pack(args, 16, width, 128), rtol=0, atol=0)
    assert torch.equal(packed.q[:, :heads], q)
    valid = [slot for slot in args.slots[0].tolist() if 0 <= slot < 320]
    kept = torch.cat([packed.slots[0], *([] if packed.rest is None else [packed.rest[0]])])
    assert kept[kept >= 0].tolist() == (valid or [0] * options[1])


@pytest.mark.parametrize("heads", [5, 16])
@pytest.mark.parametrize("given", ["lse", "counts", "lse counts sink"])
def test_finishing(device, heads, given):
    results = []
    for packer in twins(packer_for, device):
        torch.manual_seed(1)
        out = torch.randn(4, 16, 512, device=device).bfloat16()
        lse, sink = 3 * torch.randn(4, 16, device=device), torch.randn(heads, device=device)
        counts = torch.tensor([3, 0, 0, 9], dtype=torch.int32, device=device)
        out[1:3] = torch.nan
        if "counts" not in given:
            lse[1], lse[2] = torch.inf, -1e30
        parts = {"lse": lse, "counts": counts, "sink": sink}
        args = AttendArgs(None, out[:, :heads], None, want_lse="lse" in given)
        first = out[0, :heads].float()
        results.append(packer.finish(args, Outcome(out, log_base=2, **{name: parts[name] for name in given.split()})))
    torch.testing.assert_close(*results)
    out, natural = results[1]
    assert out.is_contiguous()
    assert not out[2].any()
    if given == "lse counts sink":
        torch.testing.assert_close(natural[0], lse[0, :heads] * math.log(2))
        torch.testing.assert_close(out[0], (first * (natural[0] - sink).sigmoid()[:, None]).bfloat16())


@pytest.mark.parametrize("heads", [5, 16])
@pytest.mark.parametrize("use_triton", [False, True])
def test_the_rest_of_a_row_is_added_to_a_vendors_result(device, use_triton, heads):
    """Tokens have slots on both sides, for the vendor alone, for us alone, and for neither."""
    torch.manual_seed(0)
    problem = Problem(spec_of(num_heads=heads, sinks=True), "fp8_ds_mla")
    layout, scale = problem.kv_layout, problem.spec.softmax_scale
    kv = torch.empty(2, 64, 656, dtype=torch.uint8, device=device)
    layout.fill(kv, layout.encode(*torch.randn(128, 576, device=device).bfloat16().split(512, 1)))
    q, sink = torch.randn(4, 16, 576, device=device).bfloat16(), torch.randn(heads, device=device) + 6
    slots = torch.rand(4, 128, device=device).argsort(1).int()
    slots[:, 101:], slots[1::2, 64:], slots[2:, :64] = -1, -1, -1
    begun, lse = reference.attend(kv, q, slots[:, :64], scale, 512)
    begun, lse = begun.bfloat16(), lse.float() / math.log(2)
    begun[2:], lse[2:] = torch.nan, -1e30
    binding = replace(binding_for(problem, device, 120), use_triton=use_triton)
    args = AttendArgs(kv, q[:, :heads], slots[:, 64:].contiguous(), begun if heads == 16 else None, True, sink=sink)
    out, lse = _own_attention(binding, continues=True)(heads)(args, begun, lse)
    expected, expected_lse = reference.attend(kv, q[:, :heads], slots, scale, 512, sink=sink)
    assert reference.relative_error(out, expected) < 5e-3
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("index_format", ["fp8", "fp4"])
def test_quantizing(device, index_format, dtype):
    pagers = twins(pager_for, device, index_format)
    q = (torch.randn(3, 7, 128) * 10 ** torch.linspace(-6, 1, 7)[:, None]).to(device, dtype)
    weights = torch.randn(3, 7, device=device)
    results = [pager.quantize(q, weights, 8) for pager in pagers]
    torch.testing.assert_close(*[(v.view(torch.uint8), s, w) for (v, s), w in results], rtol=0, atol=0)


@pytest.mark.parametrize(("index_format", "ratio"), [("fp8", 1), ("fp4", 4)])
def test_paging(device, index_format, ratio):
    pagers = twins(pager_for, device, index_format, index_ratio=ratio)
    table = torch.randint(-1, 7, (3, 4), dtype=torch.int32, device=device)
    lengths = torch.tensor([130, -4, 9999], dtype=torch.int32, device=device)
    ragged = Batch.ragged(table, lengths, [9, 1, 2])
    for batch, tokens, per_row in (
        (Batch.decode(table, lengths), slice(1, 3), 1),
        (Batch.decode(table.T.contiguous().T, lengths, 4), slice(2, 12), 2),
        (ragged, slice(7, 12), 1),
    ):
        torch.testing.assert_close(*[pager.rows(batch, tokens, per_row, 6, 1) for pager in pagers])
    index = torch.randint(64, (12, 64, 132 if ratio == 1 else 68), dtype=torch.uint8, device=device)[::2]
    for request, tokens, keys in ((0, slice(0, 9), 130 // ratio), (2, slice(10, 12), 256)):
        results = [pager.gather(index, ragged, request, tokens) for pager in pagers]
        torch.testing.assert_close(*[(k[:keys].view(torch.uint8), s[:keys], b) for k, s, b in results], rtol=0, atol=0)
        assert results[1][2][:, -1].tolist() == [0, keys]
