"""Runs each CUDA kernel's host module as far as the driver, which is a stand-in. It proves the call, not the kernel."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

from mla_dispatch.facts import ROUTES
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.kernels import catalog
from mla_dispatch.kernels.variant import example
from mla_dispatch.matrix.loading import load_matrix
from mla_dispatch.ops.attend import AttendArgs
from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.samples import Call
from mla_dispatch.ops.scores import ScoresArgs
from mla_dispatch.ops.workspace import Workspace
from mla_dispatch.runtime.trial import run_sample
from tools.check_architecture import card

pytest.importorskip("cuda.bindings", reason="the cuda extra is not installed")

from mla_dispatch.kernels.cuda import launch
from mla_dispatch.kernels.cuda.layout import Layout

CPU = torch.device("cpu")
LEAST_ADDRESS = 1 << 20  # above every size and stride of the samples
QUIET_CALLS = "cuDevicePrimaryCtxRetain cuDeviceGet cuCtxPushCurrent cuCtxPopCurrent cuFuncSetAttribute"


@pytest.fixture
def launches(monkeypatch):
    """Each launch that reached the driver. A program stands in for its own cubin, module and function."""
    seen = []

    def record(config, program, parameters, extra):
        layout = Layout(program.arguments)
        data = ctypes.string_at(ctypes.c_void_p.from_address(parameters).value, layout.packing.size)
        shape = {"blocks": config.gridDimX, "threads": config.blockDimX, "attributes": config.numAttrs}
        seen.append(SimpleNamespace(program=program, values=layout.packing.unpack(data), **shape))
        return (launch.SUCCESS,)

    answers = dict.fromkeys(QUIET_CALLS.split(), lambda *_: (launch.SUCCESS, 0)) | {
        "cuModuleLoadData": lambda program: (launch.SUCCESS, program),
        "cuModuleGetFunction": lambda program, name: (launch.SUCCESS, program),
        "cuOccupancyMaxActiveClusters": lambda _, config: (launch.SUCCESS, 132 // config.gridDimX),
        "cuOccupancyMaxActiveBlocksPerMultiprocessor": lambda *_: (launch.SUCCESS, 1),
        "cuLaunchKernelEx": record,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(launch.driver, name, answer)
    monkeypatch.setattr(launch, "cached_cubin", lambda program, target: program)
    monkeypatch.setattr(launch, "raw_stream", lambda device: 0)
    monkeypatch.setattr(launch, "_load", launch.Kernel)
    return seen


def select_with_a_wide_table(gpu):
    """Takes the launches for outliers and for rows that do not fit the buffer."""
    problem, tokens, width = example(max_context=1 << 20), 70, 1 << 20
    run = catalog.host_module("cuda.scores").bind(Binding(problem, CPU, gpu, None, Workspace(CPU), False))
    table = torch.zeros(1, width // 64, dtype=torch.int32).expand(tokens, -1)
    batch, slots = Batch.decode(table, table[:, 0]), torch.empty(tokens, 2048, dtype=torch.int32)
    index, q = torch.empty(1, 64, 132, dtype=torch.uint8), torch.empty(tokens, 64, 128, dtype=torch.bfloat16)
    run(ScoresArgs(index, q, torch.empty(tokens, 64), batch, torch.empty(32 * width), slots=slots))


def attend_to_a_prompt(gpu):
    """Takes the launches for a large batch with many heads."""
    problem, tokens = example(heads=128, max_tokens=600), 600
    run = catalog.host_module("cuda.attend_wide").bind(Binding(problem, CPU, gpu, None, Workspace(CPU), False))
    kv, q = torch.empty(4, 64, 656, dtype=torch.uint8), torch.empty(tokens, 128, 576, dtype=torch.bfloat16)
    run(AttendArgs(kv, q, torch.empty(tokens, 2048, dtype=torch.int32)))


@pytest.mark.parametrize("sm", [80, 90, 120])
def test_every_variants_launch_is_built(launches, sm):
    gpu, matrix = card(sm), load_matrix()
    variants = [(kernel, variant) for kernel, variant in catalog.variants(gpu) if kernel.startswith("cuda.")]
    for kernel, problem in dict.fromkeys((kernel, variant.problem) for kernel, variant in variants if variant.problem):
        run = catalog.host_module(kernel).bind(Binding(problem, CPU, gpu, None, Workspace(CPU), False))
        for route in problem.routes:
            if any(rule.kernel == kernel for rule in matrix.rules(ROUTES[route][0])):
                run_sample(problem, CPU, Call(route, 2, 100), run)
    if sm == 90:
        select_with_a_wide_table(gpu)
        attend_to_a_prompt(gpu)

    for made in launches:
        assert made.blocks > 0
        assert made.threads == made.program.threads
        assert bool(made.attributes) == (sm >= 90)
        for field, value in zip(made.program.arguments.split(), made.values, strict=True):
            if field.endswith(":pointer"):
                assert value == 0 or value >= LEAST_ADDRESS, field

    # Forms that only other batches select get the arguments that their host gave to another form.
    given = {made.program.source: made for made in launches}
    for _, (program, _) in variants:
        like = given[program.source]
        launch.Kernel(program, gpu, 0)(1, **Layout(like.program.arguments).fields(*like.values)._asdict())
        assert (launches[-1].program, launches[-1].values) == (program, like.values)
