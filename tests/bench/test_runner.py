from dataclasses import replace

import pytest
import torch

import mla_dispatch as md
from mla_dispatch.backends import torch_ops
from mla_dispatch.bench import grids
from mla_dispatch.bench.results import Cell
from mla_dispatch.bench.runner import Runner, Settings
from mla_dispatch.bench.timing import Timer
from mla_dispatch.errors import ConfigError
from mla_dispatch.matrix.options import Options
from mla_dispatch.runtime.planner import Request

SHAPE = {"requests": 2, "context": 300}


def measure(device, suite, shape=SHAPE):
    """On the torch backend, which is the one that these tests sabotage."""
    options = Options.from_arguments(disable="flashmla,flashinfer,deepgemm,cuda,triton")
    request = Request(md.ModelSpec(4, 4, 64, 0.1), options, "fp8", max_context=512)
    runner = Runner(request, device, md.probe(device), Settings(repeats=1))
    return runner.measure(Cell(suite=suite, shape=shape))


def sabotage(monkeypatch, op, damage):
    make = getattr(torch_ops, op)

    def damaged(binding):
        kernel = make(binding)
        return lambda args: damage(kernel, args)

    monkeypatch.setattr(torch_ops, op, damaged)


def skip_the_work(kernel, args):
    return None


def shift_the_scores(kernel, args):
    return kernel(args).roll(1, 1)


def repeat_a_slot(kernel, args):
    kernel(args)
    args.out[:, 0] = args.out[:, 1]


def lose_some_keys(kernel, args):
    return kernel(replace(args, slots=args.slots.index_fill(1, torch.arange(4, device=args.slots.device), -1)))


DAMAGE = {"write": skip_the_work, "scores": shift_the_scores, "top_k": repeat_a_slot, "attend": lose_some_keys}


@pytest.mark.parametrize(
    ("suite", "op"),
    [*((op, op) for op in DAMAGE), *(("step", op) for op in ("scores", "top_k", "attend")), ("select", "top_k")],
)
def test_a_wrong_kernel_gets_no_time(monkeypatch, device, suite, op):
    shape, damage = {**SHAPE, "tokens": 1}, DAMAGE[op]
    assert {entry.status for entry in measure(device, suite, shape).measurements} == {"ok"}
    sabotage(monkeypatch, op, damage)
    result = measure(device, suite, shape)
    assert {(entry.status, entry.microseconds) for entry in result.measurements} == {("wrong", None)}
    assert result.faults


@pytest.mark.parametrize("lost", [{"sink": None}, {"window_kv": None, "window_slots": None}])
def test_v4_attention_without_its_sink_or_window_is_wrong(monkeypatch, device, lost):
    sabotage(monkeypatch, "attend", lambda kernel, args: kernel(replace(args, **lost)))
    assert [entry.status for entry in measure(device, "v4_attend", {"tokens": 2}).measurements] == ["wrong"]


def test_a_kernel_that_raises_is_recorded(monkeypatch, device):
    sabotage(monkeypatch, "top_k", lambda kernel, args: 1 // 0)
    (entry,) = measure(device, "top_k").measurements
    assert entry.status == "failed"
    assert entry.detail.startswith("ZeroDivisionError")


def test_attend_counts_each_byte_and_operation_once(device):
    result = measure(device, "attend", {"tokens": 2})
    assert result.bytes == 2 * (64 * (656 + 4) + 4 * 2 * (576 + 512))
    assert result.flops == 2 * 2 * 4 * 64 * (576 + 512)


def test_the_gpu_grid_has_the_serving_shapes():
    names = {str(cell) for cell in grids.cells_of(grids.SUITES, {}, tiny=False)}
    assert "attend cache=fp8 heads=8 tokens=128" in names
    assert "scores query=e4m3 index_heads=64 next_n=4 requests=64 context=131072 width=163840" in names


def test_axes_replace_the_values_of_grids_that_have_them():
    cells = grids.cells_of(
        ["scores", "write"],
        grids.parse_axes(["index_heads=8", "next_n=1", "requests=3", "context=2K", "width=1M", "tokens=5,5"]),
        False,
    )
    assert list(map(str, cells)) == [
        "scores query=e4m3 index_heads=8 next_n=1 requests=3 context=2048 width=1048576",
        "write cache=fp8 tokens=5",
    ]


@pytest.mark.parametrize("setting", ["head=8", "heads", "heads=0", "heads=-1", "cache=fp4", "op=load", "context=8"])
def test_bad_axes_are_refused(setting):
    with pytest.raises(ConfigError):
        grids.cells_of(["prefill"], grids.parse_axes([setting]), False)


@pytest.mark.gpu
def test_a_graph_cycles_every_set_and_its_outputs_come_from_the_replay(device):
    inputs, counts = torch.randn(3, 8, device=device), torch.zeros(3, device=device)

    def call(number):
        counts[number].add_(1)
        return (inputs[number] * 2,)

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream(device)):
        timing = Timer(device, repeats=4).on_device(call, 3, capturable=True)
    assert (timing.method, len(timing.samples)) == ("graph", 4)
    assert torch.equal(timing.outputs[0], inputs[timing.last_set] * 2)
    assert counts.min() >= 4
