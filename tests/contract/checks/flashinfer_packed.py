import math
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from tests.contract.checks.blackwell import patch, replace_everywhere  # noqa: F401 (a fixture)
from tests.contract.checks.supposed import attend_rows, plan_on, read_rows, with_arbitrary_scales
from tests.vendors.cases import V4, assert_attends, attention_case, pool_case, sink_of, with_gaps, write_random

TILE = 64
HEADS = (8, 16, 32, 64, 128)
ARBITRARY_SCALES_MODEL = 2
SPARSE = import_module("flashinfer.mla._sparse_mla_sm120")
DURING_THE_KERNEL = []  # what another stream does meanwhile


def compute(q, kv, indices, out, lse, scale, lengths, arbitrary):
    """As 0.6 does."""
    assert (q.dtype, q.shape[2], kv.dtype, kv.shape[1:]) == (torch.bfloat16, 576, torch.uint8, (1, 64, 656))
    assert q.shape[1] in HEADS
    assert (indices.shape, lengths.shape) == ((len(q), 2048), (len(q),))
    assert all(tensor.is_contiguous() for tensor in (q, kv, indices, out, lengths))
    assert torch.equal(lengths, (indices >= 0).sum(1).int()), "seq_lens is each token's valid count"
    while DURING_THE_KERNEL:
        DURING_THE_KERNEL.pop()()
    for token, length in enumerate(lengths.tolist()):
        slots = indices[token, : -(-length // TILE) * TILE]
        valid = (slots >= 0) & (torch.arange(len(slots)) < length)
        rows = read_rows(kv, slots * valid, exponent_only=not arbitrary).float()  # slot 0 fills the gaps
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


class Planned:
    """From 0.7 the planner is compiled too. Its cache of plans is Python, and is the vendor's own."""

    def resolve_format(self, width, scales):
        return {(576, "pow2_fp32"): 0, (512, "auto"): 1, (576, "arbitrary_fp32"): 2, (512, "arbitrary_fp32"): 3}[
            width, scales
        ]

    def inspect_metadata(self, q, kv, indices, _out, lengths, sink, extra, extra_indices, *rest):
        model, page_size, extra_topk = rest[4], kv.shape[2], 0 if extra is None else extra_indices.shape[1]
        assert kv.shape[3] in {0: (656,), 1: (584,), 2: (656,), 3: (528, 656)}[model]
        assert extra is None or model == 1
        assert all(pool is None or pool.stride(0) % 16 == 0 for pool in (kv, extra))
        return model, *q.shape[:2], indices.shape[1], extra_topk, page_size, *[0] * 12

    def execute_attention(self, plan, q, kv, indices, sums, _lses, out, lse, scale, lengths, sink, *rest):
        pools = [(kv, indices, lengths), *[rest[:3]] * (rest[0] is not None)]
        assert (len(q), q.shape[1], rest[3], sums.nbytes) == (plan.tokens, plan.heads, 1, plan.workspace()[0][2])
        assert all(tensor.is_contiguous() for tensor in (q, out, *(part for pool in pools for part in pool[1:])))
        out[:], lse[:] = 0, -torch.inf
        for token in sum(counts for *_, counts in pools).nonzero()[:, 0].tolist() if q.any() else ():  # zeros warm up
            lists = [(pool, slots[token, : counts[token]]) for pool, slots, counts in pools]
            rows = torch.cat([read_rows(pool, slots[slots >= 0], plan.model == 0, q.shape[2]) for pool, slots in lists])
            out[token], natural = attend_rows(q[token], rows, scale, sink)
            lse[token] = (natural if sink is None else natural.logaddexp(sink)) / math.log(2)


def resolve_execution(m, *_):
    splits = m.tokens <= 64
    assert m.heads <= 128 if splits else m.heads in HEADS and m.topk % TILE == 0
    parts = (
        splits * m.tokens * (8 if m.heads == 8 else -(-m.heads // 16) * 16) * (-(-m.topk // 64) - (-m.extra_topk // 64))
    )
    lse = (m.tokens, m.heads), "float32", 4 * m.tokens * m.heads, 4
    workspace = ((parts * 512,), "bfloat16", parts * 1024, 16), ((parts,), "float32", parts * 4, 16), lse
    facts = {"scratch_heads": 1, "scratch_split_stride": 1}
    return SimpleNamespace(**m._asdict(), workspace=lambda: workspace, inspect=lambda: facts)


@pytest.fixture(autouse=True, scope="module")
def _kernels(patch):  # noqa: F811
    planned = hasattr(SPARSE, "__path__")
    if planned:
        patch.setattr(f"{SPARSE.__name__}._prepared.resolve_execution", resolve_execution)
    module = SimpleNamespace(build_and_load=Planned if planned else Module)
    replace_everywhere(patch, "gen_sparse_mla_sm120_module", lambda: module)


class TestEveryRelease:
    @pytest.mark.parametrize(
        ("tokens", "heads", "topk", "page_size"),
        [(6, 16, 2048, 64), (64, 4, 192, 256), (65, 12, 100, 64), (5, 96, 128, 64), (5, 130, 128, 64)],
    )
    def test_matches_the_reference(self, tokens, heads, topk, page_size):
        plan = plan_on("attend", "flashinfer", "auto", num_heads=heads, topk=topk, page_size=page_size, sinks=True)
        cache, q, slots = attention_case(plan, tokens, context=300)
        before = cache.kv.clone()
        assert_attends(plan, cache, q, slots)
        assert_attends(plan, cache, q[:5], slots[:5, :77], sink=sink_of(plan))
        assert torch.equal(cache.kv, before)

    def test_writes_into_out_without_an_lse(self):
        plan = plan_on("attend", "flashinfer", topk=128)
        cache, q, slots = attention_case(plan, 6, context=300)
        out = torch.empty_like(q[..., :512])
        assert plan.attend(cache, q, slots, out=out) is out
        assert torch.equal(out, plan.attend(cache, q, slots, return_lse=True)[0])

    def test_a_wrapped_cache_is_read_with_its_whole_scales(self):
        plan = plan_on("attend", "flashinfer", topk=128)
        cache, q, slots = attention_case(plan, 6, context=300)
        assert_attends(plan, with_arbitrary_scales(plan, cache), q, slots)


class TestBefore07:
    def test_a_write_to_slot_0_during_the_call_stands(self):
        plan, written = plan_on("attend", "flashinfer", topk=128), []
        cache, q, slots = attention_case(plan, 6, context=300)

        def write():
            write_random(plan, cache, slots.new_zeros(1))
            written.append(cache.kv.clone())

        DURING_THE_KERNEL.append(write)
        plan.attend(cache, q, slots)
        assert torch.equal(cache.kv, written[0])


class TestFrom07:
    @pytest.mark.parametrize("shape", [{"topk": 2176, "rope_dim": 0}, {"topk": 70, "page_size": 3}], ids=str)
    def test_wider_shapes(self, shape):
        plan = plan_on("attend", "flashinfer", num_heads=12, **shape)
        assert_attends(plan, *attention_case(plan, 6, context=300))

    @pytest.mark.parametrize(("tokens", "heads", "page_size", "gap"), [(6, 16, 64, 0), (65, 4, 2, 0), (6, 130, 2, 16)])
    def test_v4(self, tokens, heads, page_size, gap):
        plan = plan_on("attend", "flashinfer", num_heads=heads, topk=100, page_size=page_size, **V4)
        cache, q, slots = attention_case(plan, tokens, context=200)
        near, near_slots = pool_case(plan, tokens + 1, 200, 128, 256)
        if gap:
            cache, near = with_gaps(plan, cache, gap), with_gaps(plan, near, gap)
        for window in (None, (near, near_slots[:-1]), (near, near_slots[1:, :9])):
            assert_attends(plan, cache, q, slots, sink=sink_of(plan), window=window)

    @pytest.mark.parametrize("spec", [{"index_heads": 0}, V4], ids=["v3.2", "v4"])
    def test_warm_up_suffices_for_a_capture(self, monkeypatch, spec):
        for module in ("backends.flashinfer_ops", "runtime.rehearsal"):
            monkeypatch.setattr(f"mla_dispatch.{module}.REHEARSED_TOKENS", 12)
        plan = plan_on("attend", "flashinfer", num_heads=8, topk=64, max_tokens=20, **spec)
        early, q, slots = attention_case(plan, 20, context=300)
        plan.warmup(max_next_n=1)
        late, late_slots = pool_case(plan, 20, 100, 64, 256 if spec is V4 else None)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        for tokens in (11, 19):
            more = {"sink": sink_of(plan), "window": (late, late_slots[:tokens])} if spec is V4 else {}
            assert_attends(plan, early, q[:tokens], slots[:tokens], **more)
        assert_attends(plan, late, q[:7], late_slots[:7])
        cold = plan_on("attend", "flashinfer", num_heads=8, topk=192, **spec)
        with pytest.raises(ValueError, match="warm up"):  # so the vendor's cache of plans is in force
            cold.attend(early, q[:7], slots[:7])
