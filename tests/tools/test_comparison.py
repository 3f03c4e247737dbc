"""The verdicts, from made-up scores. The engines' own tests run their sides."""

import math
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import mla_dispatch as md

sys.path.append(str(Path(__file__).parents[2] / "tools"))  # where an engine's process finds it too
tool = import_module("comparison")


def side(short=0.0, long=0.0, decode=0.02):
    prompts = {"1000": [-1 + short, -2 - short], "20000": [-1 + long, -2 - long]}
    return {"prompts": prompts, "decoded": [[-1], [-1 - decode]], "preemptions": 0, "topk": 2048}


@pytest.mark.parametrize(
    ("plugin", "control", "verdicts"),
    [
        (side(0.01, 0.05), 0.3, ["agrees", "agrees", "agrees"]),
        (side(0.2, 0.05), 0.3, ["DIFFERS", "agrees", "agrees"]),
        (side(0.01, 0.11), 0.3, ["agrees", "DIFFERS", "agrees"]),
        (side(0.01, math.nan), 0.3, ["agrees", "DIFFERS", "agrees"]),
        (side(0.01, 0.05, decode=0.2), 0.3, ["agrees", "agrees", "DIFFERS"]),
        (side(0.01, 0.05), 0.15, ["agrees", "PROVES NOTHING", "agrees"]),
    ],
)
def test_the_plugin_must_be_within_the_noise_and_the_control_beyond_it(plugin, control, verdicts):
    stock = side() | {"again": side(0, 0.05)["prompts"], "control": side(0, control)["prompts"]}
    table, agreed = tool.judge(stock, plugin)
    assert list(table.columns[-1].cells) == verdicts
    assert agreed == (set(verdicts) == {"agrees"})


def test_reversed_keys_are_the_same_keys_and_leave_the_padding_behind_them():
    engine = SimpleNamespace(flash_mla_sparse_fwd=dict)
    indices = torch.tensor([[[5, 6, 7, -1]], [[1, 2, 3, 4]], [[9, 9, 9, 9]]])
    lengths = torch.tensor([3, 4, 0], dtype=torch.int32)
    with tool.keys_reversed(engine):
        given = engine.flash_mla_sparse_fwd(indices=indices, topk_length=lengths, sm_scale=0.5)
    assert given["indices"].tolist() == [[[7, 6, 5, -1]], [[4, 3, 2, 1]], [[9, 9, 9, 9]]]
    assert (given["topk_length"].tolist(), given["sm_scale"]) == ([3, 4, 0], 0.5)


@pytest.mark.parametrize(("name", "ratios"), [("deepseek-v4", [0, 4, 128, 4]), ("deepseek-v4.1", [0, 2, 1, 1])])
def test_a_preset_has_its_kinds_of_layer_in_the_models_order(name, ratios):
    config = tool.preset_config(name, 8, 4)
    assert config.get("text_config", config)["compress_ratios"] == ratios


def test_speeds_show_the_worst_cell_beside_the_mean():
    times = {"decode a": [4, 1], "decode b": [1, 2]}
    assert list(tool.speeds(times).columns[-1].cells) == ["4.00x", "0.50x", "1.41x, 0.50x"]


@pytest.mark.parametrize("name", tool.PRESETS)
def test_a_preset_is_a_config_that_the_library_reads(name):
    assert md.ModelSpec.from_config(tool.preset_config(name, 8, 3), layer=2).num_heads == 8
