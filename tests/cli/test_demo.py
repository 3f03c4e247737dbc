import re
from collections import Counter

import pytest

from mla_dispatch import Plan
from mla_dispatch.cli import main

SMALL = ["demo", "--device", "cpu", "--context", "300", "--requests", "2", "--steps", "2"]


def verdicts(output):
    return dict(re.findall(r"^ (write|select|attend) .* (ok|TOO LARGE) *$", output, re.MULTILINE))


@pytest.mark.parametrize("options", [[], ["--model", "glm-5", "--tp", "16", "--kv-cache-dtype", "bf16"]])
def test_the_demo_prints_kernels_times_and_errors(capsys, options):
    assert main([*SMALL, *options]) == 0
    output = capsys.readouterr().out
    assert "torch-scores" in output
    assert "ms for 450 tokens" in output
    assert verdicts(output) == {"write": "ok", "select": "ok", "attend": "ok"}


@pytest.mark.parametrize(
    ("model", "selecting", "kinds"),
    [
        ("deepseek-v4-flash", 1, 3),
        ("deepseek-v4.1-flash", 2, 3),
        ("glm-5.3-flash", 1, 1),
        ("hy4", 1, 1),
        ("longcat-2", 1, 1),
    ],
)
def test_the_demo_runs_each_kind_of_layer(capsys, model, selecting, kinds):
    assert main([*SMALL, "--requests", "1", "--context", "210", "--tp", "32", "--model", model]) == 0
    passed = re.findall(r"^ (write|select|attend) .* ok *$", capsys.readouterr().out, re.MULTILINE)
    assert Counter(passed) == {"write": kinds, "select": selecting, "attend": kinds}


@pytest.mark.parametrize(
    ("layer", "op", "fault"),
    [
        (0, "recent", lambda real: lambda plan, batch, n: real(plan, batch, n - 1)),
        (3, "attend", lambda real: lambda *arguments, sink, window: real(*arguments, window=window)),
        (3, "new_slots", lambda real: lambda plan, batch, ratio=64: real(plan, batch, ratio=ratio)),
    ],
    ids=["short-window", "no-sink", "misplaced-entries"],
)
def test_a_wrong_step_of_deepseek_v4_fails_the_demo(monkeypatch, layer, op, fault):
    monkeypatch.setattr(Plan, op, fault(getattr(Plan, op)))
    assert (
        main([*SMALL, "--requests", "1", "--context", "140", "--model", "deepseek-v4-flash", "--layer", str(layer)])
        == 1
    )


@pytest.mark.parametrize(
    ("op", "fault"),
    [
        ("write", lambda real: lambda plan, cache, latent, *rest: real(plan, cache, latent * 0.9, *rest)),
        ("select", lambda real: lambda plan, cache, q, weights, batch: real(plan, cache, q, weights.abs(), batch)),
        ("select", lambda real: lambda *arguments: real(*arguments)[:, :1].repeat(1, 128)),
        ("attend", lambda real: lambda *arguments: real(*arguments) * 1.01),
        ("attend", lambda real: lambda *arguments: real(*arguments) * float("nan")),
    ],
    ids=["wrong-scale", "wrong-picks", "repeated-picks", "one-percent-off", "nan"],
)
def test_a_wrong_op_fails_the_demo(capsys, monkeypatch, op, fault):
    monkeypatch.setattr(Plan, op, fault(getattr(Plan, op)))
    assert main(SMALL) == 1
    assert [name for name, verdict in verdicts(capsys.readouterr().out).items() if verdict != "ok"] == [op]


@pytest.mark.gpu
@pytest.mark.parametrize(("disabled", "how"), [("", "one CUDA graph"), ("triton,cuda,deepgemm", "eager")])
def test_the_demo_on_a_gpu(capsys, monkeypatch, disabled, how):
    monkeypatch.setenv("MLA_DISPATCH_DISABLE", disabled)
    assert main(["demo", "--tp", "8", "--context", "3000", "--steps", "3"]) == 0
    assert how in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["deepseek-v4-flash", "deepseek-v4.1-flash", "glm-5.3-flash", "hy4", "longcat-2"])
def test_every_family_replays_from_a_graph(capsys, model):
    assert main(["demo", "--model", model, "--tp", "8", "--context", "20000", "--requests", "2", "--steps", "5"]) == 0
    assert "eager" not in capsys.readouterr().out
