from dataclasses import replace

import pytest

import mla_dispatch as md
from mla_dispatch.probing.environment import Environment, Gpu, Library, Toolchain
from mla_dispatch.problem import Problem
from mla_dispatch.runtime.tuning import load_tuning, overlay_path, save_tuning

GPU = Gpu(name="Some GPU", sm=90, sm_count=132, shared_memory=1, uuid="a")
TRITON = Library(backend="triton", module="triton", status="ok", version="3.6")
VENDOR = Library(backend="flashmla", module="flash_mla", status="ok", version="1.0")
HERE = Environment(gpu=GPU, toolchain=Toolchain(torch="2.11"), libraries=(TRITON,))
PROBLEM = Problem(md.ModelSpec(16, 64, 2048, 0.1), "bf16")
TUNING = {"attend": [(8, "one"), (256, "other")]}


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("MLA_DISPATCH_HOME", str(tmp_path))
    return save_tuning(HERE, PROBLEM, TUNING)


def changed(**fields):
    return HERE.model_copy(update=fields)


@pytest.mark.parametrize(
    ("environment", "problem"),
    [
        (HERE, PROBLEM),
        (changed(gpu=GPU.model_copy(update={"index": 3, "uuid": "b"})), PROBLEM),
        (changed(libraries=()), PROBLEM),
        (HERE, replace(PROBLEM, max_tokens=9, max_context=99, spec=replace(PROBLEM.spec, softmax_scale=1))),
    ],
)
def test_it_applies_to_like_gpus_and_problems(environment, problem):
    assert load_tuning(environment, problem) == TUNING


@pytest.mark.parametrize(
    ("environment", "problem"),
    [
        (changed(gpu=GPU.model_copy(update={"name": "Another"})), PROBLEM),
        (changed(gpu=None), PROBLEM),
        (HERE, replace(PROBLEM, cache_format="fp8_ds_mla")),
        (HERE, replace(PROBLEM, deterministic=True)),
        (HERE, replace(PROBLEM, spec=replace(PROBLEM.spec, num_heads=8))),
    ],
)
def test_others_are_quietly_untuned(environment, problem, caplog):
    assert load_tuning(environment, problem) == {}
    assert not caplog.text


@pytest.mark.parametrize(
    ("environment", "culprit"),
    [
        (changed(libraries=(TRITON.model_copy(update={"version": "3.7"}),)), "triton"),
        (changed(libraries=(TRITON, VENDOR)), "flash_mla"),
        (changed(toolchain=Toolchain(torch="2.12")), "torch"),
    ],
)
def test_a_new_build_makes_it_stale(environment, culprit, caplog):
    assert load_tuning(environment, PROBLEM) == {}
    assert f"{culprit} changed" in caplog.text


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: b"",
        lambda text: b"\xff\xfe",
        lambda text: text[:-20],
        lambda text: text.replace(b'"version": 1', b'"version": 2'),
        lambda text: text.replace(b"256,", b"-1,"),
        lambda text: text.replace(b"Some GPU", b"Another"),
    ],
)
def test_a_damaged_file_is_ignored_and_named(path, damage, caplog):
    path.write_bytes(damage(path.read_bytes()))
    assert load_tuning(HERE, PROBLEM) == {}
    assert str(path) in caplog.text


def test_it_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("MLA_DISPATCH_TUNING", "off")
    assert load_tuning(HERE, PROBLEM) == {}


@pytest.mark.parametrize("fault", ["unknown names", "garbage", "a folder"])
def test_no_overlay_stops_planning(fault):
    environment = md.probe("cpu")
    path = overlay_path(environment, PROBLEM)
    if fault == "unknown names":
        save_tuning(environment, PROBLEM, {"attend": [(9, "gone"), (2, "cuda-attend")], "no route": []})
    elif fault == "garbage":
        path.write_text("{")
    else:
        path.mkdir()
    plan = md.plan(PROBLEM.spec, "bf16", device="cpu", max_tokens=16, max_context=64)
    assert [band.rule.id for band in plan._decision.routes["attend"]] == ["torch-attend"]
