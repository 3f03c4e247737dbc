from dataclasses import replace

import pytest

import mla_dispatch as md
from mla_dispatch.problem import Problem

pytest.importorskip("cuda.bindings", reason="the cuda extra is not installed")

from mla_dispatch.kernels.cuda import build, tiles

PROGRAM = tiles.top_k_program(Problem(md.ModelSpec(16, 64, 64, 0.1), "bf16"))


def test_a_damaged_cubin_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("MLA_DISPATCH_HOME", str(tmp_path))
    fresh = build.cached_cubin.__wrapped__(PROGRAM, 90)
    assert fresh.startswith(b"\x7fELF")
    (stored,) = (tmp_path / "cubins").iterdir()
    stored.write_bytes(stored.read_bytes()[:-100])
    assert build.cached_cubin.__wrapped__(PROGRAM, 90) == fresh

    monkeypatch.setattr(build, "compile_program", lambda *_: pytest.fail("the cache was repaired"))
    assert build.cached_cubin.__wrapped__(PROGRAM, 90) == fresh


def test_too_little_shared_memory_does_not_compile():
    with pytest.raises(md.MLADispatchError, match="too little shared memory"):
        build.compile_program(replace(PROGRAM, shared_bytes=1024), 90)


@pytest.mark.parametrize(
    ("clusters", "pieces", "expected"), [(1, 16, 8), (1, 4, 4), (1, 0, 1), (46, 16, 4), (999, 16, 1)]
)
def test_clusters_grow_only_while_all_run_at_once(clusters, pieces, expected):
    assert tiles.cluster_size(clusters, pieces, {1: 396, 2: 198, 4: 92, 8: 45, 16: 0}) == expected


def test_resident_clusters_are_counted_without_sharing_sms():
    assert tiles.one_block_per_sm({1: 264, 2: 132, 16: 14}, 132) == {1: 132, 2: 66, 16: 7}
    assert tiles.one_block_per_sm({1: 188, 8: 22, 16: 0}, 188) == {1: 188, 8: 22, 16: 0}
