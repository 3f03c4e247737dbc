from importlib.util import find_spec

import pytest
import torch

import mla_dispatch as md
from mla_dispatch import reference
from tests.contract.checks.extensions import Extension, import_with
from tests.contract.checks.supposed import SM, SM_COUNT, plan_on
from tests.vendors.cases import assert_scores, assert_selects_in_place, index_query, paged_keys

LENGTHS = [100, 0, 700, 1, -3]
PAGE_SIZES = (32, 64) if SM // 10 == 10 else (64,)


def dequantize(values, scales):
    assert values.is_contiguous()
    if values.dtype == torch.float8_e4m3fn:
        assert scales is None or scales.dtype == torch.float32
        return values.float() * (1 if scales is None else scales[..., None])
    assert SM > 90
    assert (values.dtype, scales.dtype, scales.shape) == (torch.int8, torch.int32, values.shape[:-1])
    packed = values.view(torch.uint8).long()
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    exponents = scales[..., None].contiguous().view(torch.uint8).float().repeat_interleave(32, -1)
    return torch.tensor(reference.E2M1_VALUES)[codes] * 2 ** (exponents - 127)


def unscored(q, weights, width):
    assert q.shape[-2] in (32, 64)
    assert (weights.shape, weights.dtype) == ((q.shape[:-2].numel(), q.shape[-2]), torch.float32)
    assert weights.is_contiguous()
    return torch.full((len(weights), width + 256), torch.nan)[:, :width]


def requests_in(options):
    """The optional arguments differ by release. Whichever they are, none may ask for cleaning or for bf16."""
    assert all(
        option is None or torch.is_tensor(option) or option in (False, "float32", torch.float32) for option in options
    )
    return next((option for option in options if torch.is_tensor(option)), None)


class Kernels(Extension):
    def __init__(self):
        self.calls = []

    def get_num_sms(self):
        return SM_COUNT

    def get_paged_mqa_logits_metadata(self, lengths, page_size, sm_count, indices=None):
        assert (lengths.dim(), lengths.dtype, sm_count) == (2, torch.int32, SM_COUNT)
        assert page_size in PAGE_SIZES
        assert lengths.is_contiguous()
        assert (indices is not None) == needs_indices()
        self.calls.append(("schedule", len(lengths)))
        schedule = torch.zeros(sm_count + 1, 2, dtype=torch.int32)
        schedule[-1, 0], schedule[0, 1] = len(lengths), lengths.sum()  # the end, and a stamp to catch a stale one
        return schedule

    def fp8_paged_mqa_logits(self, q, *rest):
        return self.fp8_fp4_paged_mqa_logits(q, None, *rest)

    def fp8_fp4_paged_mqa_logits(self, q, q_scales, kv, weights, lengths, table, schedule, width, *options):
        indices, rows, next_n = requests_in(options), *q.shape[:2]
        assert (indices is not None) == needs_indices()
        assert indices is None or (indices.shape, indices.dtype, next_n) == ((rows,), torch.int32, 1)
        assert next_n in (1, 2)
        assert kv.shape[1] in PAGE_SIZES
        assert (kv.shape[2:], kv.dtype, kv.stride(1)) == ((1, q.shape[3] + 4), torch.uint8, q.shape[3] + 4)
        assert (len(table), table.stride(1), table.dtype) == (rows, 1, torch.int32)
        assert (lengths.shape, lengths.is_contiguous()) == ((rows, next_n), True)
        assert (schedule[-1, 0], schedule[0, 1]) == (rows, lengths.sum()), "a schedule for other rows or lengths"
        assert ((lengths > 0) & (lengths <= width)).all(), "it would hang, or write past its row"
        self.calls.append(("paged", rows))
        logits, queries = unscored(q, weights, width), dequantize(q, q_scales).flatten(0, 1)
        for token, length in enumerate(lengths.flatten().tolist() if weights.any() else ()):  # zeros warm up
            pages = table[token // next_n, : -(-length // kv.shape[1])]
            if ((pages >= 0) & (pages < len(kv))).all():
                keys = reference.read_index(kv[:, :, 0], pages)[:length].float()
                logits[token, :length] = weights[token] @ (queries[token] @ keys.T).relu()
        return logits

    def fp8_mqa_logits(self, q, *rest):
        return self.fp8_fp4_mqa_logits(q, None, *rest)

    def fp8_fp4_mqa_logits(self, q, q_scales, keys, key_scales, weights, starts, ends, *options):
        assert options[:2] == (False, 0) if cleans() else options[0] == len(keys)
        for bounds in (starts, ends):
            assert (bounds.shape, bounds.dtype, bounds.is_contiguous()) == ((len(q),), torch.int32, True)
        assert not starts.any()
        self.calls.append(("ragged", len(q)))
        logits, queries, keys = unscored(q, weights, len(keys)), dequantize(q, q_scales), dequantize(keys, key_scales)
        for token, end in enumerate(ends.tolist()):
            logits[token, :end] = weights[token] @ (queries[token] @ keys[:end].T).relu()
        return logits


KERNELS = Kernels()
DEEP_GEMM = import_with("deep_gemm" if find_spec("deep_gemm") else "vllm.third_party.deep_gemm", KERNELS, ["deep_gemm"])


def cleans():
    return hasattr(DEEP_GEMM, "fp8_paged_mqa_logits")


def needs_indices():
    return SM // 10 == 10 and not cleans()


class Checks:
    def plan(self, **options):
        KERNELS.calls.clear()
        return plan_on("scores", "deepgemm", index_cache_dtype=self.index_format, topk=64, **options)

    def check(self, plan, cache, batch, every=1):
        q, weights = index_query(plan, batch.num_tokens)
        assert_scores(cache, q, weights, batch, plan.scores(cache, q, weights, batch), every, plan.spec.index_ratio)

    @pytest.mark.parametrize(("heads", "next_n"), [(64, 1), (32, 2), (8, 3), (40, 4)])
    def test_decode(self, heads, next_n):
        plan = self.plan(index_heads=heads)
        cache, table, seq_lens = paged_keys(plan, LENGTHS)
        self.check(plan, cache, md.Batch.decode(table, seq_lens, next_n))

    def test_a_mixed_batch_uses_both_kernels(self):
        plan = self.plan()
        cache, table, seq_lens = paged_keys(plan, LENGTHS)
        self.check(plan, cache, md.Batch.ragged(table, seq_lens, [3, 1, 200, 1, 0]), every=3)
        assert [call for call in KERNELS.calls if call[0] != "schedule"] == [
            ("paged", 4),
            ("ragged", 200),
            ("paged", 1),
        ]

    def test_select_picks_from_each_kernels_own_scores(self):
        plan = self.plan()
        cache, table, seq_lens = paged_keys(plan, LENGTHS)
        assert_selects_in_place(plan, cache, md.Batch.ragged(table, seq_lens, [3, 1, 50, 1, 0]))

    def test_compressed_keys(self):
        plan = self.plan(index_heads=16, index_ratio=4)
        cache, table, entries = paged_keys(plan, LENGTHS)
        self.check(plan, cache, md.Batch.decode(table, 4 * entries + 1, 4))
        self.check(plan, cache, md.Batch.ragged(table, 4 * entries + 1, [3, 1, 50, 1, 0]), every=3)

    def test_query_lengths_on_the_device(self):
        plan, query_lens = self.plan(), [3, 0, 50, 1, 0]
        cache, table, seq_lens = paged_keys(plan, LENGTHS)
        q, weights = index_query(plan, 60)
        batch = md.Batch.ragged(table, seq_lens, seq_lens.new_tensor(query_lens), num_tokens=60)
        scores = plan.scores(cache, q, weights, batch)[:54]
        assert_scores(cache, q, weights, md.Batch.ragged(table, seq_lens, query_lens), scores, every=3)

    def test_many_requests_with_strided_tables_and_lengths(self):
        plan = self.plan(index_heads=32)
        cache, table, seq_lens = paged_keys(plan, [request % 70 for request in range(1100)])
        table, seq_lens = torch.stack([table, table], -1)[..., 0], seq_lens.repeat_interleave(2)[::2]
        self.check(plan, cache, md.Batch.decode(table, seq_lens), every=7)

    def test_the_schedule_is_built_once_a_step(self):
        plan = self.plan()
        cache, table, seq_lens = paged_keys(plan, LENGTHS)
        layers, batch = [cache, plan.wrap_cache(None, cache.index.clone())], md.Batch.decode(table, seq_lens)
        for _ in range(2):
            for layer in layers:
                self.check(plan, layer, batch)
            seq_lens -= 1
        assert [name for name, _ in KERNELS.calls] == ["schedule", "paged", "paged"] * 2


class TestFp8(Checks):
    index_format = "fp8"

    def test_warm_up_meets_every_size_of_scheduler(self):
        plan = self.plan(index_heads=32, max_tokens=100, max_context=64)
        plan.warmup(max_next_n=1)
        sizes = {-(-rows // 32) for name, rows in KERNELS.calls if name == "schedule"}
        assert sizes == ({1, 2, 3, 4} if SM // 10 == 10 else {1, 32})


class TestFp4(Checks):
    index_format = "fp4"

    def test_the_smallest_pages(self):
        plan = self.plan(page_size=PAGE_SIZES[0])
        cache, table, seq_lens = paged_keys(plan, LENGTHS)
        self.check(plan, cache, md.Batch.ragged(table, seq_lens, [3, 1, 50, 1, 0]))
