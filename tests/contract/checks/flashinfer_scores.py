from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

import mla_dispatch as md
from mla_dispatch import reference
from tests.contract.checks.blackwell import patch  # noqa: F401 (a fixture)
from tests.contract.checks.supposed import SM, SM_COUNT, plan_on
from tests.vendors.cases import assert_scores, index_query, paged_keys

LENGTHS = [100, 0, 700, 1, -3]


class OnGpu(torch.Tensor):
    """For the vendor's checks, which refuse the CPU."""

    is_cuda = True
    device = torch.device("cuda", 0)


def pretending(check):
    def run(*given):
        check_of = [value.as_subclass(OnGpu) if torch.is_tensor(value) else value for value in given]
        return check(*[OnGpu.device if isinstance(value, torch.device) else value for value in check_of])

    return run


def score(index, queries, weights, pages_of, lengths, out):
    index = index[:, : index.shape[1] // 132 * 132].unflatten(1, (-1, 132))
    for token, length in enumerate(lengths.tolist()):
        assert 0 <= length <= min(out.shape[1], len(pages_of(token)) * index.shape[1]), "it would leave its rows"
        pages = pages_of(token)[: -(-length // index.shape[1])]
        if length and ((pages >= 0) & (pages < len(index))).all():
            keys = reference.read_index(index, pages)[:length].float()
            out[token, :length] = weights[token] @ (queries[token].view(torch.float8_e4m3fn).float() @ keys.T).relu()


def schedule_sm100(lengths, **_):
    assert (lengths.dim(), lengths.dtype) == (1, torch.int32)
    return torch.full((SM_COUNT + 1, 2), int(lengths.sum()), dtype=torch.int32)


def kernel_sm100(index, q, weights, out, table, lengths, schedule, _pages, rows):
    assert (schedule == lengths.sum()).all(), "a schedule for other lengths"
    assert (q.shape[2], out.stride(0) % 256, q.permute(2, 0, 1).is_contiguous()) == (rows, 0, True)
    score(index, q.permute(2, 0, 1), weights.T, table.__getitem__, lengths, out)


def kernel_sm120(lengths, _schedule, _rows, next_n, *rest):
    q, index, _scales, weights, out, _, table, _, _, table_stride = rest[6:16]
    assert (lengths > 0).all()
    pages_of = lambda token: table[token // next_n * table_stride :]  # noqa: E731
    score(index, q.view(*weights.shape, 128), weights, pages_of, lengths, out)


@pytest.fixture(autouse=True, scope="module")
def _kernels(patch):  # noqa: F811
    if SM == 120:
        module = import_module("flashinfer.experimental.deepgemm_sm120_paged_mqa_logits.sm120_paged_mqa")
        checks = ["_check_context_lens"]

        def load_program(_arch, name):
            record = module._catalog()["programs"][name]
            return {record["ffi_entry"]: kernel_sm120}, record

        stand_ins = {"load_program": load_program, "_resolve_device": lambda *_: ("sm_120a", SM_COUNT, SM_COUNT)}
        patch.setattr("tvm_ffi.use_torch_stream", torch.no_grad)
    else:
        module = import_module("flashinfer.attn_scores.attn_scores")
        checks = ["_validate_paged_inputs", "_validate_schedule_meta"]
        stand_ins = {
            "_require_cute_dsl": lambda *_: None,
            "_to_cutlass": lambda dtype: dtype,
            "cutlass": SimpleNamespace(Float16=torch.float16),
            "_cached_max_smem_per_block": lambda _: 232448,
            "_arch_for_launch": lambda *_: f"sm_{SM}a",
            "_cached_compile_fp8_kernel": lambda *_: kernel_sm100,
        }
        patch.setattr(torch.cuda, "current_device", lambda: 0)
        patch.setattr("flashinfer.compute_paged_mqa_logits_schedule", schedule_sm100)
    for name, value in {**stand_ins, **{name: pretending(getattr(module, name)) for name in checks}}.items():
        patch.setattr(module, name, value, raising=False)


def check(plan, cache, batch, every=1):
    q, weights = index_query(plan, batch.num_tokens)
    assert_scores(cache, q, weights, batch, plan.scores(cache, q, weights, batch), every, plan.spec.index_ratio)


@pytest.mark.parametrize(("heads", "next_n", "ratio"), [(64, 1, 1), (32, 2, 4), (16, 3, 2), (5, 4, 1)])
def test_decode(heads, next_n, ratio):
    plan = plan_on("scores", "flashinfer", index_heads=heads, topk=64, index_ratio=ratio)
    cache, table, entries = paged_keys(plan, LENGTHS)
    check(plan, cache, md.Batch.decode(table, entries * ratio + ratio - 1, next_n))


def test_a_mixed_batch_on_strided_pages_and_tables():
    plan = plan_on("scores", "flashinfer", topk=64)
    cache, table, seq_lens = paged_keys(plan, LENGTHS)
    cache = plan.wrap_cache(None, torch.stack([cache.index, cache.index], 1)[:, 1])
    table = torch.stack([table, table], -1)[..., 0]
    check(plan, cache, md.Batch.ragged(table, seq_lens, [3, 1, 60, 1, 0]), every=3)
    check(plan, cache, md.Batch.decode(table, seq_lens))
