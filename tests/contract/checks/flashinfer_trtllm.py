import math
from types import SimpleNamespace

import pytest
import torch

import mla_dispatch as md
from tests.contract.checks.blackwell import patch, replace_everywhere  # noqa: F401 (a fixture)
from tests.contract.checks.supposed import attend_rows, plan_on, read_rows
from tests.vendors.cases import V4, assert_attends, attention_case, pool_case, sink_of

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
    assert len(workspace) > 9 * MIB + 2048 * heads * tokens * (lse is not None)
    assert ((lengths > 0) & (lengths <= min(most, topk))).all(), "it cannot take an empty row"
    for token, length in enumerate(lengths.tolist()):
        out[token, 0], row_lse = attend_rows(q[token], read_rows(kv, slots[token, 0, :length]), scale)
        if lse is not None:
            lse[token] = row_lse / math.log(2)


def trtllm_v4(out, q, far, near, workspace, counters, table, *rest):
    seen, lengths, scale, value_scale, tokens, query_length, *_, sink = (rest[2:] if len(rest) > 12 else rest)[:10]
    assert (value_scale, query_length, table.shape[0], table.shape[1] % 4) == (1.0, 1, tokens, 0)
    assert all(tensor.is_contiguous() for tensor in (q, out, far, near, table))
    assert not counters.any()
    assert len(workspace) >= 128 * MIB
    for token, (window, length) in enumerate(zip(seen.clamp(max=128).tolist(), lengths.tolist(), strict=True)):
        assert 128 <= length <= table.shape[1]
        assert window or length > 128, "it cannot take an empty row"
        lists = (near, table[token, :window]), (far, table[token, 128:length])
        rows = torch.cat([read_rows(pool, slots, width=512) for pool, slots in lists])
        out[token, 0] = attend_rows(q[token], rows, scale, sink)[0]


@pytest.fixture(autouse=True, scope="module")
def _kernels(patch):  # noqa: F811
    module = SimpleNamespace(
        trtllm_paged_attention_decode=trtllm_paged_attention_decode,
        trtllm_paged_attention_decode_sparse_mla_dsv4=trtllm_v4,
    )
    replace_everywhere(patch, "get_trtllm_gen_fmha_module", lambda: module)


class TestEveryRelease:
    @pytest.mark.parametrize(
        ("tokens", "heads", "topk", "page_size"),
        [(6, 16, 2048, 64), (6, 4, 2176, 256), (6, 96, 190, 32), (70, 128, 8, 64)],
    )
    def test_matches_the_reference(self, tokens, heads, topk, page_size):
        plan = plan_on("attend", "flashinfer", "auto", num_heads=heads, topk=topk, page_size=page_size, sinks=True)
        cache, q, slots = attention_case(plan, tokens, context=300)
        assert_attends(plan, cache, q, slots)
        assert_attends(plan, cache, q[:6], slots[:6, :7], sink=sink_of(plan))
        assert torch.equal(plan.attend(cache, q, slots), plan.attend(cache, q, slots, return_lse=True)[0])
        assert plan.workspace_bytes < 200 * MIB

    def test_is_never_handed_packed_rows(self):
        with pytest.raises(md.MLADispatchError, match="cache_format bf16"):
            plan_on("attend", "flashinfer", "fp8")


class TestV4:
    @pytest.mark.parametrize(("heads", "topk", "page_size"), [(16, 190, 64), (4, 50, 2)])
    def test_one_pool_and_two(self, heads, topk, page_size):
        plan = plan_on("attend", "flashinfer", "bf16", num_heads=heads, topk=topk, page_size=page_size, **V4)
        cache, q, slots = attention_case(plan, 6, context=200)
        near, near_slots = pool_case(plan, 7, 200, 128, 256)
        for window in (None, (near, near_slots[:-1]), (near, near_slots[1:, :9])):
            assert_attends(plan, cache, q, slots, sink=sink_of(plan), window=window)
