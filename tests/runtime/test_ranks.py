import json

import pytest
import torch
import torch.distributed as dist

import mla_dispatch as md
from tests.launching import torchrun
from tests.runtime import rank_cases


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """By case: rank 0's, then rank 1's."""
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(rank_cases.__file__, folder)
    first, second = (json.loads((folder / f"{rank}.json").read_text()) for rank in range(2))
    return {case: (first[case], second[case]) for case in first}


@pytest.mark.parametrize(
    ("case", "cache_format"),
    [
        ("alike", "bf16"),
        ("auto differs", "fp8_ds_mla"),
        ("one is explicit", "bf16"),
        ("spellings", "fp8_ds_mla"),
        ("only bf16 is shared", "bf16"),
        ("afterwards", "bf16"),
    ],
)
def test_ranks_share_a_cache_format(outcomes, case, cache_format):
    assert [outcome.get("format", outcome) for outcome in outcomes[case]] == [cache_format] * 2


def test_ranks_capture_only_if_all_can(outcomes):
    assert [outcome["cudagraph"] for outcome in outcomes["both capture"]] == [True, True]
    assert [outcome["cudagraph"] for outcome in outcomes["one captures"]] == [False, False]
    assert "rank 1 cannot capture" in outcomes["one captures"][0]["explained"]


@pytest.mark.parametrize(
    ("case", "error", "words"),
    [
        ("nothing is shared", "NoKernelError", ["rank 0", "attend"]),
        ("formats differ", "ConfigError", ["bf16 on rank 0", "fp8_ds_mla on rank 1"]),
        ("pages differ", "ConfigError", ["page_size"]),
        ("no kernel", "NoKernelError", ["rank 1", "flashmla"]),
        ("bad backend", "ConfigError", ["rank 1", "nonsense"]),
        ("bad device", "ConfigError", ["rank 1", "nonsense"]),
        ("bad spec", "ConfigError", ["rank 1", "ModelSpec"]),
        ("both fail", "ConfigError", ["rank 0", "score_bytes", "rank 1", "e5m2"]),
        ("probing fails", "MLADispatchError", ["rank 1", "OSError: no driver"]),
        ("not a group", "ConfigError", ["ProcessGroup"]),
    ],
)
def test_every_rank_raises_the_same_error(outcomes, case, error, words):
    first, second = outcomes[case]
    assert first == second
    assert first["error"] == error
    assert [word for word in words if word not in first["message"]] == []


def test_a_subgroup_plans_without_the_others(outcomes):
    outsider, member = outcomes["subgroup"]
    assert "not in group" in outsider["message"]
    assert member["format"] == "bf16"


def test_a_group_needs_torch_distributed():
    with pytest.raises(md.MLADispatchError, match="init_process_group"):
        md.plan(rank_cases.SPEC, device="cpu", group=object())


@pytest.mark.gpu
def test_one_nccl_rank(device, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert md.plan(rank_cases.SPEC, "fp8", device=device, group=dist.group.WORLD).cache_format == "fp8_ds_mla"
        with pytest.raises(md.MLADispatchError, match="rank 0 could not plan"):
            md.plan(rank_cases.SPEC, torch.float8_e5m2, device=device, group=dist.group.WORLD)
    finally:
        dist.destroy_process_group()
