import math
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from tests.contract.checks.blackwell import patch, replace_everywhere  # noqa: F401 (a fixture)
from tests.contract.checks.supposed import plan_on, read_rows, with_arbitrary_scales
from tests.vendors.cases import assert_attends, attention_case

TILE = 64
ARBITRARY_SCALES_MODEL = 2


def compute(q, kv, indices, out, lse, scale, lengths, arbitrary):
    assert (q.dtype, q.shape[2], kv.dtype, kv.shape[1:]) == (torch.bfloat16, 576, torch.uint8, (1, 64, 656))
    assert q.shape[1] in (8, 16, 32, 64, 128)
    assert (indices.shape, lengths.shape) == ((len(q), 2048), (len(q),))
    assert all(tensor.is_contiguous() for tensor in (q, kv, indices, out, lengths))
    assert torch.equal(lengths, (indices >= 0).sum(1).int()), "seq_lens is each token's valid count"
    for token, length in enumerate(lengths.tolist()):
        slots = indices[token, : -(-length // TILE) * TILE]
        valid = (slots >= 0) & (torch.arange(len(slots)) < length)
        rows = read_rows(kv.view(-1, 656), slots * valid, exponent_only=not arbitrary).float()  # slot 0 fills the gaps
        logits = (scale * q[token].float() @ rows.T).masked_fill(~valid, -1e30)
        out[token] = logits.softmax(-1) @ rows[:, :512]
        if lse is not None:
            lse[token] = logits.logsumexp(-1) / math.log(2) if length else -1e30


class Module:
    """The compiled module of 0.6."""

    def sparse_mla_sm120_decode_dsv3_2(self, q, kv, indices, _sums, _lses, out, lse, _splits, scale, lengths, *rest):
        assert len(q) <= 64
        compute(q, kv, indices, out, lse, scale, lengths, rest[1] == ARBITRARY_SCALES_MODEL)

    def sparse_mla_sm120_paged_attention(self, q, kv, indices, out, lse, scale, model, lengths, *_):
        assert len(q) > 64
        compute(q, kv, indices, out, lse, scale, lengths, model == ARBITRARY_SCALES_MODEL)


def functional_run(q, kv, indices, out, _workspace, scale, *, lengths, lse, kv_scale_format, lse_scale, **_):
    """From 0.7 the planning is compiled too, so the stand-in begins one call earlier."""
    assert import_module("flashinfer.mla._sparse_mla_sm120._execution").normalize_kv_scale_format(kv_scale_format)
    assert lse_scale == 1
    compute(q, kv, indices, out, lse, scale, lengths, kv_scale_format == "arbitrary_fp32")
    return lse


@pytest.fixture(autouse=True, scope="module")
def _kernels(patch):  # noqa: F811
    sparse = import_module("flashinfer.mla._sparse_mla_sm120")
    if hasattr(sparse, "__path__"):
        patch.setattr(f"{sparse.__name__}._prepared.functional_run", functional_run)
    else:
        replace_everywhere(patch, "gen_sparse_mla_sm120_module", lambda: SimpleNamespace(build_and_load=Module))


@pytest.mark.parametrize(
    ("tokens", "heads", "topk", "page_size"),
    [(6, 16, 2048, 64), (64, 4, 192, 256), (65, 8, 100, 64), (5, 96, 128, 64), (5, 130, 128, 64)],
)
def test_matches_the_reference(tokens, heads, topk, page_size):
    plan = plan_on("attend", "flashinfer", "auto", num_heads=heads, topk=topk, page_size=page_size)
    cache, q, slots = attention_case(plan, tokens, context=300)
    before = cache.kv.clone()
    assert_attends(plan, cache, q, slots)
    assert torch.equal(cache.kv, before)


def test_writes_into_out_without_an_lse():
    plan = plan_on("attend", "flashinfer", topk=128)
    cache, q, slots = attention_case(plan, 6, context=300)
    out = torch.empty_like(q[..., :512])
    assert plan.attend(cache, q, slots, out=out) is out
    assert torch.equal(out, plan.attend(cache, q, slots, return_lse=True)[0])


def test_a_wrapped_cache_is_read_with_its_whole_scales():
    plan = plan_on("attend", "flashinfer", topk=128)
    cache, q, slots = attention_case(plan, 6, context=300)
    assert_attends(plan, with_arbitrary_scales(plan, cache), q, slots)
