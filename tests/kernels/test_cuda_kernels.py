"""What is particular to the CUDA attention kernels: every way to split a row, and fp16's range."""

from itertools import product

import pytest
import torch

import mla_dispatch as md
from mla_dispatch import reference
from mla_dispatch.facts import BF16, FP8_DS_MLA, FP8_V4
from mla_dispatch.kernels.cuda.sm90 import attend_wide, unpack
from mla_dispatch.ops.attend import AttendArgs
from mla_dispatch.probing.gpu import read_gpu
from mla_dispatch.problem import Problem
from mla_dispatch.runtime.executor import bind
from tests.kernels.bindings import binding_for

pytestmark = pytest.mark.gpu

SCALE = 0.1352
SLOTS = 4096
CACHE_FORMATS = (FP8_DS_MLA, BF16)


def kernel_for(name, problem, device, as_sm=None):
    binding = binding_for(problem, device, as_sm)
    sm = binding.gpu.sm
    if sm < 90 or (name in ("attend_slim", "attend_wide") and sm != 90):
        pytest.skip(f"cuda.{name} does not run on SM{sm}")
    return bind(f"cuda.{name}", binding)


@pytest.fixture(params=[1, 2, 3, 8, 11, 17, 32], ids="splits{}".format)
def _every_split(request, monkeypatch):
    def forced(tokens, heads, topk, tiling, resident):
        return min(request.param, -(-topk // tiling.keys))

    monkeypatch.setattr("mla_dispatch.kernels.cuda.common.attention.count_splits", forced)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def random_cache(problem, device, gain=1.0):
    latent = (torch.randn(SLOTS, 512, device=device) * gain).bfloat16()
    rope = torch.randn(SLOTS, problem.spec.rope_dim, device=device)
    return problem.kv_layout.encode(latent, rope)[0].view(SLOTS // 64, 64, -1)


def assert_attends(run, kv, q, slots):
    assert_close_to_reference(*run(AttendArgs(kv, q, slots, want_lse=True)), kv, q, slots)


def assert_close_to_reference(out, lse, kv, q, slots, **options):
    expected, expected_lse = reference.attend(kv, q, slots, SCALE, **options)
    for token, (row, expected_row) in enumerate(zip(out.cpu(), expected.cpu(), strict=True)):
        assert reference.relative_error(row, expected_row) < 5e-3, token
    torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-4, atol=1e-3)


@pytest.mark.usefixtures("_every_split")
@pytest.mark.parametrize("rope_dim", [64, 0])
@pytest.mark.parametrize(
    ("name", "cache_format", "as_sm"),
    [
        *product(["attend"], CACHE_FORMATS, [None, 120]),
        *product(["attend_slim", "attend_wide"], CACHE_FORMATS, [None]),
    ],
)
def test_attend(device, name, as_sm, rope_dim, cache_format):
    for heads, topk in ((8, 2048), (70, 2176), (16, 20), (13, 1000), (24, 200)):
        problem = Problem(md.ModelSpec(heads, 64, topk, SCALE, rope_dim=rope_dim), cache_format)
        kv = random_cache(problem, device)
        kv[0].view(torch.uint8).fill_(0xFF)
        q = torch.randn(5, heads, problem.spec.head_dim, device=device).bfloat16()
        slots = torch.randint(64, SLOTS, (5, topk), dtype=torch.int32, device=device)
        slots[1] = -1
        slots[2, : topk // 2] = -1
        slots[3, 7:] = -1
        slots[4, ::3] = SLOTS
        assert_attends(kernel_for(name, problem, device, as_sm), kv, q, slots)


@pytest.mark.usefixtures("_every_split")
@pytest.mark.parametrize(
    ("name", "heads"), [("attend", 21), ("attend_slim", 8), ("attend_slim", 21), ("attend_wide", 70)]
)
@pytest.mark.parametrize("cache_format", [FP8_V4, BF16])
def test_wide_lists_of_two_pools_end_at_their_last_key(device, name, heads, cache_format):
    spec = md.ModelSpec(heads, 64, 4001, SCALE, 448, value_dim=512, sinks=True, window=130)
    problem, tokens = Problem(spec, cache_format), 70

    def pool(page_size):
        gains = 2 ** torch.randint(-6, 2, (SLOTS, 8, 1), device=device).float()  # another scale for each 64 columns
        rows = (torch.randn(SLOTS, 8, 64, device=device) * gains).flatten(1)
        layout = problem.kv_layout
        shape = SLOTS // page_size, page_size, layout.row_bytes // layout.element_bytes
        pages = torch.empty(shape, dtype=layout.dtype, device=device)
        return layout.fill(pages, layout.encode(rows[:, :448], rows[:, 448:]))

    def lists(width):
        slots = torch.randint(SLOTS, (tokens, width), dtype=torch.int32, device=device)
        lengths = (torch.rand(tokens, 1, device=device) ** 3 * 1.2 * width).int()
        slots[torch.arange(width, device=device) >= lengths] = -1
        slots[torch.arange(0, tokens, 3), torch.randint(width, (24,))] = 7  # a lone key, after a gap
        slots[1] = -1
        return slots

    kv, slots, window = pool(2), lists(4001), (pool(256), lists(130))
    q, sink = torch.randn(tokens, heads, 512, device=device).bfloat16(), torch.randn(heads, device=device) * 3
    result = kernel_for(name, problem, device)(AttendArgs(kv, q, slots, None, True, None, sink, *window))
    assert_close_to_reference(*result, kv, q, slots, latent_dim=448, value_dim=512, sink=sink, window=window)


@pytest.mark.usefixtures("_every_split")
@pytest.mark.parametrize(("name", "heads"), [*product(["attend_slim"], [8, 16, 40]), ("attend_wide", 70)])
@pytest.mark.parametrize("cache_format", CACHE_FORMATS)
def test_a_block_keeps_nothing_from_its_earlier_rows(device, name, heads, cache_format):
    problem = Problem(md.ModelSpec(heads, 64, 320, SCALE), cache_format)
    tokens = 3 * read_gpu(device.index).sm_count + 5
    kv = random_cache(problem, device, 10 ** torch.linspace(-2, 1, SLOTS, device=device)[:, None])
    kv[0].view(torch.uint8).fill_(0xFF)
    q = (torch.randn(tokens, heads, 576, device=device) * torch.rand(tokens, 1, 1, device=device)).bfloat16()
    reach = torch.randint(1, SLOTS - 64, (tokens, 1), device=device)  # so that rows differ in their largest scale
    slots = 64 + (torch.rand(tokens, 320, device=device) * reach).int()
    slots[torch.arange(320, device=device) >= torch.randint(-60, 500, (tokens, 1), device=device)] = -1
    slots[::7, 5] = 0  # a NaN row, which must stay in its own token
    run, healthy = kernel_for(name, problem, device), torch.arange(tokens, device=device) % 7 > 0
    out, lse = run(AttendArgs(kv, q, slots, want_lse=True))
    assert out[~healthy].isnan().all()
    assert_close_to_reference(out[healthy], lse[healthy], kv, q[healthy], slots[healthy])
    assert torch.equal(run(AttendArgs(kv, q, slots, want_lse=False))[0][healthy], out[healthy])


@pytest.mark.usefixtures("_every_split")
@pytest.mark.parametrize("heads", [16, 32])
@pytest.mark.parametrize("name", ["attend", "attend_slim", "attend_wide"])
@pytest.mark.parametrize("cache_format", CACHE_FORMATS)
def test_attend_while_logits_and_scales_keep_rising(device, name, heads, cache_format):
    problem = Problem(md.ModelSpec(heads, 64, 2048, SCALE), cache_format)
    kv = random_cache(problem, device, 2 ** torch.linspace(-12, 3, SLOTS, device=device)[:, None])
    q = torch.randn(10, heads, 576, device=device).bfloat16()
    rising = torch.arange(0, SLOTS, 2, dtype=torch.int32, device=device)
    assert_attends(kernel_for(name, problem, device), kv, q, torch.stack([rising, rising.flip(0)] * 5))


@pytest.mark.parametrize("name", ["attend", "attend_slim", "attend_wide"])
def test_the_parts_of_a_row_hold_the_largest_fp8_value(device, name):
    problem = Problem(md.ModelSpec(16, 64, 2048, SCALE), "fp8_ds_mla")
    kv = random_cache(problem, device)
    kv[..., :512] = 0x7E  # 448
    kv[..., 512:528].view(torch.float32).fill_(2.0**20 * (1 if name == "attend_wide" else 1.9999))
    q = torch.randn(1, 16, 576, device=device).bfloat16()
    q[..., :512] = 0
    assert_attends(kernel_for(name, problem, device), kv, q, torch.arange(2048, device=device).int()[None])


@pytest.mark.usefixtures("_every_split")
def test_the_parts_of_a_slim_row_hold_the_smallest_fp8_values(device):
    problem = Problem(md.ModelSpec(16, 64, 8192, SCALE), "fp8_ds_mla")
    kv = random_cache(problem, device)
    kv[..., :512] &= 0x87  # subnormal
    kv[..., 512:528].view(torch.float32).fill_(1.3)
    q = 8 * torch.randn(2, 16, 576, device=device).bfloat16()  # so that a few keys make up each sum
    slots = torch.randint(SLOTS, (2, 8192), dtype=torch.int32, device=device)
    assert_attends(kernel_for("attend_slim", problem, device), kv, q, slots)


@pytest.mark.parametrize("name", ["attend", "attend_slim", "attend_wide"])
@pytest.mark.parametrize(("query_gain", "cache_gain"), [(1e6, 1e-6), (1e-7, 1e7), (1e5, 1.0), (0.0, 1.0), (1.0, 0.0)])
@pytest.mark.parametrize("cache_format", CACHE_FORMATS)
def test_attend_beyond_the_range_of_fp16(device, name, query_gain, cache_gain, cache_format):
    problem = Problem(md.ModelSpec(16, 64, 2048, SCALE, rope_dim=0), cache_format)
    q = (torch.randn(2, 16, 512, device=device) * query_gain).bfloat16()
    slots = torch.randperm(SLOTS, device=device).int().view(2, 2048)
    assert_attends(kernel_for(name, problem, device), random_cache(problem, device, cache_gain), q, slots)


@pytest.mark.parametrize("name", ["attend", "attend_slim"])
def test_attend_reads_any_scale(device, name):
    problem = Problem(md.ModelSpec(16, 64, 2048, SCALE), "fp8_ds_mla")
    kv = random_cache(problem, device)
    scales = kv[..., 512:528].view(torch.float32)
    scales *= 10 ** (-6 * torch.rand_like(scales))
    scales[::5, :, 1] = 0
    q = torch.randn(2, 16, 576, device=device).bfloat16()
    assert_attends(kernel_for(name, problem, device), kv, q, torch.randperm(SLOTS, device=device).int().view(2, -1))


@pytest.mark.parametrize("name", ["attend", "attend_slim", "attend_wide"])
@pytest.mark.parametrize(("heads", "tokens"), [(16, 2), (32, 140)])
@pytest.mark.parametrize("huge", [1e8, 1e10, 1e20])
def test_one_huge_key_costs_the_heads_that_ignore_it_nothing(device, name, heads, tokens, huge):
    problem = Problem(md.ModelSpec(heads, 64, 512, SCALE), "fp8_ds_mla")
    latent, rope = torch.randn(SLOTS, 512, device=device), torch.randn(SLOTS, 64, device=device)
    latent[3, 5] = huge
    kv = problem.kv_layout.encode(latent, rope)[0].view(SLOTS // 64, 64, -1)
    q = torch.randn(tokens, heads, 576, device=device).bfloat16()
    q[..., 5] = -1
    q[0, 0, 5] = 1  # one head of one token sees that key alone
    slots = torch.arange(512, dtype=torch.int32, device=device).repeat(tokens, 1)
    assert_attends(kernel_for(name, problem, device), kv, q, slots)


@pytest.mark.parametrize("page_size", [1, 4, 64])
@pytest.mark.parametrize("cache_format", CACHE_FORMATS)
def test_attend_gives_the_same_bits_wherever_the_pages_lie(device, cache_format, page_size):
    problem = Problem(md.ModelSpec(16, 64, 2048, SCALE), cache_format, page_size=page_size, deterministic=True)
    kv = random_cache(problem, device).view(SLOTS // page_size, page_size, -1)
    q = torch.randn(3, 16, 576, device=device).bfloat16()
    slots = torch.randint(SLOTS, (3, 2048), device=device)
    moved = torch.randperm(len(kv), device=device)
    moved_slots = moved.argsort()[slots // page_size] * page_size + slots % page_size
    run = kernel_for("attend_slim", problem, device)
    first = run(AttendArgs(kv, q, slots.int(), want_lse=True))
    assert_close_to_reference(*first, kv, q, slots)
    assert all(map(torch.equal, first, run(AttendArgs(kv[moved], q, moved_slots.int(), want_lse=True))))


@pytest.mark.parametrize("name", ["attend_slim", "attend_wide"])
def test_a_batch_whose_parts_take_several_launches_has_the_same_bits(device, name, monkeypatch):
    problem = Problem(md.ModelSpec(16, 64, 1024, SCALE), "fp8_ds_mla", batch_invariant=True)
    kv, q = random_cache(problem, device), torch.randn(11, 16, 576, device=device).bfloat16()
    slots = torch.randint(SLOTS, (11, 1024), dtype=torch.int32, device=device)
    run, args = kernel_for(name, problem, device), AttendArgs(kv, q[..., :512], slots, None, True, q[..., 512:])
    at_once = run(args)
    assert_close_to_reference(*at_once, kv, q, slots)
    monkeypatch.setattr("mla_dispatch.kernels.cuda.common.attention.MOST_PARTS", 200)
    assert all(map(torch.equal, at_once, run(args)))


@pytest.mark.parametrize("stride", [1, 2, 8])
def test_attend_when_keys_crowd_the_same_place_in_their_lines(device, stride):
    problem = Problem(md.ModelSpec(16, 64, 2048, SCALE), "fp8_ds_mla")
    q = torch.randn(8, 16, 576, device=device).bfloat16()
    slots = stride * torch.randint(SLOTS // 8 - 1, (8, 2048), device=device) + torch.arange(8, device=device)[:, None]
    slots[torch.rand(8, 2048, device=device) < 0.3] = -1
    assert_attends(kernel_for("attend_slim", problem, device), random_cache(problem, device), q, slots.int())


@pytest.mark.parametrize(("rope_dim", "page_size"), [(64, 64), (64, 48), (0, 1)])
@pytest.mark.parametrize("fits", [True, False])
def test_a_large_batch_converts_its_rows_first_if_they_fit(device, monkeypatch, rope_dim, page_size, fits):
    problem = Problem(md.ModelSpec(70, 64, 300, SCALE, rope_dim=rope_dim), FP8_DS_MLA, page_size=page_size)
    rows = random_cache(problem, device, 2 ** torch.linspace(-9, 2, SLOTS, device=device)[:, None]).flatten(0, 1)
    named = torch.arange(SLOTS, device=device) % 200 + torch.randint(20, (SLOTS,), device=device) * 60_000
    pages = int(named.max()) // page_size + 1  # so that the marks take more words than a block has threads
    kv = torch.full((pages, page_size, rows.shape[1]), 0xFF, dtype=torch.uint8, device=device)
    kv.flatten(0, 1)[named.unique()] = rows[: len(named.unique())]
    slots = named[torch.randint(SLOTS, (24, 300), device=device)].int()
    slots[1], slots[2, 100:], slots[3, ::3], slots[4, 0] = -1, -1, pages * page_size, named.max()
    q = torch.randn(24, 70, problem.spec.head_dim, device=device).bfloat16()
    monkeypatch.setattr("mla_dispatch.kernels.cuda.common.attention.count_splits", lambda *_: 1)
    args = AttendArgs(kv, q, slots, want_lse=True)
    direct, _ = kernel_for("attend_wide", problem, device)(args)

    runs = len((slots[(slots >= 0) & (slots < pages * page_size)] // unpack.RUN).unique())
    most_rows = (runs if fits else runs - 1) * unpack.RUN
    monkeypatch.setattr(attend_wide, "FEWEST_READS", 0)
    monkeypatch.setattr(attend_wide, "READS_PER_COPY", 1)
    monkeypatch.setattr(attend_wide, "MOST_COPIED_BYTES", most_rows * 2 * problem.spec.head_dim)
    out, lse = kernel_for("attend_wide", problem, device)(args)
    assert_close_to_reference(out, lse, kv, q, slots)
    assert torch.equal(out, direct) != fits  # the two kernels round differently, so the bits tell which one ran
