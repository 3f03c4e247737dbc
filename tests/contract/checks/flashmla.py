from importlib.util import find_spec

import pytest
import torch

import mla_dispatch as md
from tests.contract.checks.extensions import Extension, import_with
from tests.contract.checks.supposed import SM, attend_rows, plan_on, read_rows, with_arbitrary_scales
from tests.vendors.cases import assert_attends, attention_case


def attend(q, slots, read, scale):
    assert q.dtype == torch.bfloat16
    assert q.shape[1] in (64, 128)
    out, lse = q.new_zeros(*q.shape[:2], 512), torch.full(q.shape[:2], torch.inf)  # what an empty row gives
    for token, row in enumerate(slots):
        if len(rows := read(row)):
            out[token], lse[token] = attend_rows(q[token], rows, scale)
    return out, lse


class Kernels(Extension):
    def sparse_decode_fwd(self, q, kv, indices, lengths, sink, schedule, splits, *rest):
        assert (lengths, sink, *rest[:4]) == (None, None, None, None, None, 512)
        assert (q.shape[1], q.shape[3], kv.shape[2:], kv.stride(1), kv.dtype) == (1, 576, (1, 656), 656, torch.uint8)
        assert (indices.shape[:2], indices.shape[2] % 64, indices.dtype) == (q.shape[:2], 0, torch.int32)
        assert schedule is None or schedule == q.shape, "a schedule for another shape"
        rows = kv.view(-1, 656)
        out, lse = attend(q[:, 0], indices[:, 0], lambda row: read_rows(rows, row[row != -1], SM > 90), rest[4])
        return out[:, None], lse[..., None], q.shape, q.shape

    def sparse_prefill_fwd(self, q, kv, indices, scale, value_dim, *rest):
        assert (value_dim, kv.shape[1:], kv.dtype, kv.stride(2)) == (512, (1, q.shape[2]), torch.bfloat16, 1)
        assert (indices.shape[:2], indices.shape[2] % 128, indices.dtype) == ((len(q), 1), 0, torch.int32)
        out, lse = attend(q, indices[:, 0], lambda row: kv[row[(row >= 0) & (row < len(kv))], 0], scale)
        return out, lse, lse


# torch.ops.flash_mla, the V4.1 kernels, is left out: a call without use_legacy fails.
MODULE = (
    "vllm.third_party.flashmla.flash_mla_interface" if find_spec("vllm") and not find_spec("flash_mla") else "flash_mla"
)
import_with(MODULE, Kernels(), ["flash_mla_legacy", "_flashmla_C"])


@pytest.mark.parametrize("dtype", ["fp8", "bf16"])
@pytest.mark.parametrize(("heads", "topk", "page_size"), [(16, 2048, 64), (128, 100, 16), (200, 192, 256)])
def test_matches_the_reference(dtype, heads, topk, page_size):
    plan = plan_on("attend", "flashmla", dtype, num_heads=heads, topk=topk, page_size=page_size)
    for tokens in (6, 1, 6):
        assert_attends(plan, *attention_case(plan, tokens, context=300))


def test_no_rope_in_padded_bf16_rows():
    plan = plan_on("attend", "flashmla", "bf16", topk=128, rope_dim=0)
    cache, q, slots = attention_case(plan, 6, context=300)
    assert_attends(plan, plan.wrap_cache(torch.nn.functional.pad(cache.kv, (0, 64)), None), q, slots)


def test_is_kept_from_arbitrary_scales():
    plan = plan_on("attend", "flashmla", topk=64)
    with pytest.raises(md.MLADispatchError, match="scales pow2"):
        with_arbitrary_scales(plan, plan.allocate_cache(2))
