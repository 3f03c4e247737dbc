import math
from types import SimpleNamespace

import pytest
import torch

import mla_dispatch as md
from tests.contract.checks.blackwell import patch, replace_everywhere  # noqa: F401 (a fixture)
from tests.contract.checks.supposed import attend_rows, plan_on, read_rows
from tests.vendors.cases import assert_attends, attention_case

MIB = 1 << 20


def trtllm_paged_attention_decode(out, _out_scale, q, kv, _values, workspace, *rest):
    if rest[0].dtype == torch.uint8:  # from 0.6.18, counters of their own
        assert not rest[0].any()
        rest = rest[1:]
    slots, lengths, query_length, most, scale, value_scale, *_, topk = rest[:12]
    lse = rest[21]
    tokens, heads = q.shape[:2]
    assert (q.dtype, kv.dtype, kv.is_contiguous(), q.is_contiguous()) == (torch.bfloat16, torch.bfloat16, True, True)
    assert (query_length, value_scale, topk % 4, slots.shape) == (1, 1.0, 0, (tokens, 1, topk))
    assert heads in (8, 16, 32, 64, 128)
    assert len(workspace) > 9 * MIB + 2048 * heads * tokens
    assert ((lengths > 0) & (lengths <= min(most, topk))).all(), "it cannot take an empty row"
    for token, length in enumerate(lengths.tolist()):
        out[token, 0], row_lse = attend_rows(q[token], read_rows(kv.view(-1, 576), slots[token, 0, :length]), scale)
        if lse is not None:
            lse[token] = row_lse / math.log(2)


@pytest.fixture(autouse=True, scope="module")
def _kernels(patch):  # noqa: F811
    module = SimpleNamespace(trtllm_paged_attention_decode=trtllm_paged_attention_decode)
    replace_everywhere(patch, "get_trtllm_gen_fmha_module", lambda: module)


@pytest.mark.parametrize(
    ("tokens", "heads", "topk", "page_size"),
    [(6, 16, 2048, 64), (6, 4, 2176, 256), (6, 96, 190, 32), (520, 128, 8, 64)],
)
def test_matches_the_reference(tokens, heads, topk, page_size):
    plan = plan_on("attend", "flashinfer", "auto", num_heads=heads, topk=topk, page_size=page_size)
    cache, q, slots = attention_case(plan, tokens, context=300)
    assert_attends(plan, cache, q, slots)
    assert torch.equal(plan.attend(cache, q, slots), plan.attend(cache, q, slots, return_lse=True)[0])


def test_is_never_handed_packed_rows():
    with pytest.raises(md.MLADispatchError, match="cache_format bf16"):
        plan_on("attend", "flashinfer", "fp8")
