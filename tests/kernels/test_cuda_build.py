import math
from dataclasses import replace

import pytest

import mla_dispatch as md
from mla_dispatch.problem import Problem

pytest.importorskip("cuda.bindings", reason="the cuda extra is not installed")

from mla_dispatch.kernels.cuda import build
from mla_dispatch.kernels.cuda.common import attention, scores
from mla_dispatch.kernels.cuda.portable import merge, top_k
from mla_dispatch.kernels.cuda.sm90 import attend_slim, attend_wide

PROGRAM = top_k.program(Problem(md.ModelSpec(16, 64, 64, 0.1), "bf16"))
SM90 = build.Target(90, 90)


def test_a_damaged_cubin_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("MLA_DISPATCH_HOME", str(tmp_path))
    fresh = build.cached_cubin.__wrapped__(PROGRAM, SM90)
    assert fresh.startswith(b"\x7fELF")
    (stored,) = (tmp_path / "cubins").iterdir()
    stored.write_bytes(stored.read_bytes()[:-100])
    assert build.cached_cubin.__wrapped__(PROGRAM, SM90) == fresh

    monkeypatch.setattr(build, "compile_program", lambda *_: pytest.fail("the cache was repaired"))
    assert build.cached_cubin.__wrapped__(PROGRAM, SM90) == fresh


def test_too_little_shared_memory_does_not_compile():
    with pytest.raises(md.MLADispatchError, match="too little shared memory"):
        build.compile_program(replace(PROGRAM, shared_bytes=1024), SM90)


@pytest.mark.parametrize(
    ("tokens", "width", "expected"),
    [(1, 1 << 20, 8), (1, 32768, 4), (1, 32769, 8), (1, 8192, 1), (46, 1 << 20, 4), (999, 1 << 20, 1)],
)
def test_clusters_grow_only_while_all_run_at_once(tokens, width, expected):
    assert top_k.cluster_size(tokens, width, {1: 396, 2: 198, 3: 130, 4: 92, 8: 45, 16: 0}) == expected


def fp8_problem(heads):
    return Problem(md.ModelSpec(heads, 64, 2048, 0.1), "fp8_ds_mla")


@pytest.mark.parametrize(
    ("tokens", "slim", "wide"),
    [(1, 32, 32), (8, 16, 16), (32, 4, 4), (80, 1, 3), (128, 1, 1), (160, 2, 2), (4096, 1, 1)],
)
def test_rows_are_split_only_while_that_fills_the_gpu_better(tokens, slim, wide):
    assert attention.count_splits(tokens, 16, 2048, attend_slim.tilings(fp8_problem(16))[-1], 132) == slim
    assert attention.count_splits(tokens, 64, 2048, attend_wide.tiling(fp8_problem(64)), 132) == wide
    assert attention.count_splits(tokens, 64, 64, attend_wide.tiling(fp8_problem(64)), 132) == 1


@pytest.mark.parametrize(
    ("heads", "fp8", "bf16"),
    [(1, [8], [8]), (16, [8, 16], [8, 16]), (24, [8, 16, 32], [8, 16]), (128, [16, 32], [16]), (512, [32], [16])],
)
def test_the_last_slim_block_takes_any_batch(heads, fp8, bf16):
    for cache_format, expected in (("fp8_ds_mla", fp8), ("bf16", bf16)):
        tilings = attend_slim.tilings(replace(fp8_problem(heads), cache_format=cache_format))
        assert [tiling.heads for tiling in tilings] == expected
        assert tilings[-1].most_groups == math.inf


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 48, 64, 1000, 65535, 65537, 2**31 - 1])
def test_the_kernels_divide_exactly_by_multiplying(divisor):
    factor, shift = attention.divider(divisor)
    last_multiple = (2**31 - 1) // divisor * divisor
    assert factor < 2**32
    for number in (0, divisor - 1, divisor, last_multiple - 1, last_multiple, 2**31 - 1):
        assert 2 * number * factor >> 32 >> shift == number // divisor


def test_the_merge_has_a_thread_for_every_part():
    for count in range(2, merge.MOST_SPLITS + 1):
        for rows in (1, 13, 4000):
            program, blocks, lanes = merge.plan_merge(rows, count, 132)
            assert lanes in (1, 2, 4, 8)
            assert lanes * merge.MOST_PARTS_EACH >= count
            assert 0 <= blocks * program.threads - rows * merge.ROW_CHUNKS * lanes < program.threads


def test_the_merge_adds_a_batch_invariant_row_in_one_order():
    for count in range(2, attention.Tiling._field_defaults["invariant_splits"] + 1):
        assert {merge.plan_merge(rows, count, 132)[2] for rows in (1, 8, 16, 4096)} == {1}


@pytest.mark.parametrize(("next_n", "expected"), [(0, [0]), (1, [1]), (3, [1, 3]), (4, [1, 2, 4]), (6, [1, 2, 3, 0])])
def test_draft_tokens_are_cut_into_even_groups_where_they_can_be(next_n, expected):
    assert scores.group_sizes(next_n) == expected


def test_resident_clusters_are_counted_without_sharing_sms():
    assert top_k.one_block_per_sm({1: 264, 2: 132, 16: 14}, 132) == {1: 132, 2: 66, 16: 7}
    assert top_k.one_block_per_sm({1: 188, 8: 22, 16: 0}, 188) == {1: 188, 8: 22, 16: 0}


def test_a_build_can_be_dumped(tmp_path, monkeypatch):
    monkeypatch.setenv("MLA_DISPATCH_DUMP_DIR", str(tmp_path / "new"))
    monkeypatch.setenv("MLA_DISPATCH_LINE_INFO", "1")
    cubin = build.cached_cubin.__wrapped__(merge.SMALL, build.Target(80, 90))
    dumped = {file.suffix: file.read_bytes() for file in (tmp_path / "new").iterdir()}
    assert dumped[".cubin"] == cubin
    assert b"registers" in dumped[".log"]
    assert b".loc" in dumped[".ptx"]
    assert b".target sm_90" in dumped[".ptx"]
    assert b"griddepcontrol" not in dumped[".ptx"]  # which an SM80 lacks
