from importlib.util import find_spec

import pytest
import torch

import mla_dispatch as md
from tests.contract.checks.extensions import Extension, import_with
from tests.contract.checks.supposed import SM, attend_rows, plan_on, read_rows, with_arbitrary_scales
from tests.vendors.cases import V4, assert_attends, attention_case, pool_case, sink_of


def attend(q, read, scale, sink):
    assert (q.dtype, q.is_contiguous()) == (torch.bfloat16, True)
    assert sink is None or (sink.shape, sink.dtype) == (q.shape[1:2], torch.float32)
    assert q.shape[1] in (64, 128)
    out, lse = q.new_zeros(*q.shape[:2], 512), torch.full(q.shape[:2], torch.inf)  # what an empty row gives
    for token in range(len(q)):
        if len(rows := read(token)):
            out[token], lse[token] = attend_rows(q[token], rows, scale, sink)
    return out, lse


class Kernels(Extension):
    def sparse_decode_fwd(self, q, kv, indices, lengths, sink, schedule, splits, *rest):
        pools = [(kv, indices, lengths), *[rest[:3]] * (rest[0] is not None)]
        v4, counts = kv.shape[3] == 584, [None if ends is None else ends.tolist() for *_, ends in pools]
        assert (q.shape[1], q.shape[3], rest[3]) == (1, 512 if v4 else 576, 512)
        assert v4 or counts == [None], "SM90 takes neither lengths nor a second pool with 656-byte rows"
        for pool, slots, _ in pools:
            row = 584 if v4 else 656
            assert (pool.shape[2:], pool.stride(1), pool.dtype) == ((1, row), row, torch.uint8)
            assert SM == 90 or pool.stride(0) % (576 if v4 else 656) == 0
            assert (slots.shape[:2], slots.shape[2] % 64, slots.dtype) == (q.shape[:2], 0, torch.int32)
        made_for = q.shape, [slots.shape for _, slots, _ in pools], counts
        assert schedule is None or schedule == made_for, "a schedule for other shapes or lengths"

        def read(token):
            lists = [(pool, slots[token, 0, : None if ends is None else ends[token]]) for pool, slots, ends in pools]
            return torch.cat([read_rows(pool, slots[slots != -1], SM > 90) for pool, slots in lists])

        out, lse = attend(q[:, 0], read, rest[4], sink)
        return out[:, None], lse[..., None], made_for, made_for

    def sparse_prefill_fwd(self, q, kv, indices, scale, value_dim, sink, *rest):
        assert (value_dim, kv.shape[1:], kv.dtype, kv.stride(2)) == (512, (1, q.shape[2]), torch.bfloat16, 1)
        assert (indices.shape[:2], indices.shape[2] % 128, indices.dtype) == ((len(q), 1), 0, torch.int32)
        valid = (indices >= 0) & (indices < len(kv))
        out, lse = attend(q, lambda token: kv[indices[token][valid[token]], 0], scale, sink)
        return out, lse, lse


# torch.ops.flash_mla, the V4.1 kernels, is left out: a call without use_legacy fails.
MODULE = (
    "vllm.third_party.flashmla.flash_mla_interface" if find_spec("vllm") and not find_spec("flash_mla") else "flash_mla"
)
import_with(MODULE, Kernels(), ["flash_mla_legacy", "_flashmla_C"])


@pytest.mark.parametrize("dtype", ["fp8", "bf16"])
@pytest.mark.parametrize(("heads", "topk", "page_size"), [(16, 2048, 64), (128, 100, 16), (200, 192, 256)])
def test_matches_the_reference(dtype, heads, topk, page_size):
    plan = plan_on("attend", "flashmla", dtype, num_heads=heads, topk=topk, page_size=page_size, sinks=True)
    for tokens, sink in ((6, None), (1, None), (6, sink_of(plan))):
        assert_attends(plan, *attention_case(plan, tokens, context=300), sink=sink)


@pytest.mark.parametrize(("heads", "topk", "page_size"), [(16, 100, 64), (130, 8192, 2)])
def test_v4(heads, topk, page_size):
    plan = plan_on("attend", "flashmla", num_heads=heads, topk=topk, page_size=page_size, **V4)
    cache, q, slots = attention_case(plan, 6, context=200)
    near, near_slots = pool_case(plan, 7, 200, 128, 256)
    for window in (None, (near, near_slots[:-1]), (near, near_slots[1:, :9])):
        slots = slots.roll(1, 0)
        assert_attends(plan, cache, q, slots, sink=sink_of(plan), window=window)


def test_v4_in_one_pool_of_bf16():
    plan = plan_on("attend", "flashmla", "bf16", **V4 | {"topk": 0})
    assert_attends(plan, *attention_case(plan, 6, context=200), sink=sink_of(plan))


def test_no_rope_in_padded_bf16_rows():
    plan = plan_on("attend", "flashmla", "bf16", topk=128, rope_dim=0)
    cache, q, slots = attention_case(plan, 6, context=300)
    assert_attends(plan, plan.wrap_cache(torch.nn.functional.pad(cache.kv, (0, 64)), None), q, slots)


def test_is_kept_from_arbitrary_scales():
    plan = plan_on("attend", "flashmla", topk=64)
    with pytest.raises(md.MLADispatchError, match="lacks the feature arbitrary_scales"):
        with_arbitrary_scales(plan, plan.allocate_cache(2))
