from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

from mla_dispatch.errors import CaptureError, ConfigError
from tests.conformance import data
from tests.conformance.rules import BASE, ON_GPU, Shape
from tests.conformance.verdicts import assert_select
from tests.runtime.steps import Step, make_plan, stall

OTHER = Shape(heads=64, dtype="bf16")


def repeat_on_a_new_stream(step):
    with torch.cuda.stream(torch.cuda.Stream()) if ON_GPU else nullcontext():
        return [step.run() for _ in range(100 if ON_GPU else 5)]


@pytest.mark.parametrize("shared", [False, True], ids=["two_plans", "one_plan"])
def test_two_threads(shared):
    first = Step(make_plan(deterministic=True))
    second = Step(first.plan, new=2) if shared else Step(make_plan(OTHER, deterministic=True), new=2, shape=OTHER)
    synchronize = torch.cuda.synchronize if ON_GPU else int
    synchronize()
    with ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(repeat_on_a_new_stream, (first, second)))
    synchronize()
    for step, results in zip((first, second), outcomes, strict=True):
        step.verify(results[0])
        assert all(torch.equal(*pair) for result in results for pair in zip(result, results[0], strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("disable", [(), ("cuda", "triton"), ("cuda", "deepgemm", "flashmla", "flashinfer")], ids=str)
def test_every_launch_is_on_the_current_stream(disable):
    step, stream = Step(make_plan(BASE, disable=disable)), torch.cuda.Stream()
    step.run()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        stall(0.1)
        for tensor in step.inputs:
            tensor.neg_()
        results = step.run()
    stream.synchronize()
    step.verify(results)


@pytest.mark.gpu
def test_a_second_stream_waits_for_the_workspace():
    plan, streams = make_plan(), [torch.cuda.Stream(), torch.cuda.Stream()]
    steps = Step(plan), Step(plan)
    steps[0].run()
    torch.cuda.synchronize()
    with torch.cuda.stream(streams[0]):
        stall(0.3)
        stalled = streams[0].record_event()
        first = steps[0].run()
    with torch.cuda.stream(streams[1]):
        second = steps[1].run()
    streams[1].synchronize()
    assert stalled.query()
    torch.cuda.synchronize()
    steps[0].verify(first)
    steps[1].verify(second)


def select_of(step, **options):
    return step.plan.select(step.cache, *step.inputs[3:5], step.batch, **options)


def verify_select(step, slots):
    assert_select(step.shape, step.cache, step.scene, *step.inputs[3:5], slots)


@pytest.mark.gpu
@pytest.mark.parametrize("warmed_there", [False, True], ids=["new_stream", "stream_that_ran_it"])
def test_a_call_beside_another_threads_capture_runs_or_raises(warmed_there):
    plan, stream, graph = make_plan(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    captured, beside = Step(plan), Step(plan)
    captured.run(), beside.run()
    out, other = data.ints([[-7] * BASE.topk] * 3), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream) if warmed_there else nullcontext():
        select_of(captured)

    def call():
        with torch.cuda.stream(other):
            select_of(beside, out=out)
        other.synchronize()

    with ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        slots = select_of(captured)
        error = pool.submit(call).exception()
    graph.replay()
    verify_select(captured, slots)
    if warmed_there:
        assert isinstance(error, CaptureError)
        torch.cuda.synchronize()
        call()
    else:
        assert error is None
    verify_select(beside, out)


@pytest.mark.gpu
@pytest.mark.parametrize("shared", [False, True], ids=["one_plan", "shared_workspace"])
@pytest.mark.parametrize("warmed_there", [False, True], ids=["new_stream", "stream_that_ran_it"])
def test_branches_of_one_graph_take_turns_at_the_workspace(warmed_there, shared):
    plan, graph = make_plan(max_context=60000), torch.cuda.CUDAGraph()
    second = make_plan(max_context=60000, share_workspace=plan) if shared else plan
    steps, (main, fork) = (
        [Step(p, [50000, 9000]) for p in (plan, second, plan)],
        (torch.cuda.Stream() for _ in range(2)),
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(main) if warmed_there else nullcontext():
        for step in steps:
            step.run()
    with torch.cuda.graph(graph, stream=main):
        fork.wait_stream(main)
        results = [select_of(steps[0])]
        with torch.cuda.stream(fork):
            results.append(select_of(steps[1]))
        results.append(select_of(steps[2]))
        main.wait_stream(fork)
    for _ in range(20):
        graph.replay()
        for step, slots in zip(steps, results, strict=True):
            verify_select(step, slots)


def test_plans_that_share_a_workspace_hold_it_once():
    first = make_plan()
    alone = first.workspace_bytes
    second = make_plan(max_tokens=8, share_workspace=first)
    assert first.workspace_bytes == second.workspace_bytes < alone + make_plan(max_tokens=8).workspace_bytes
    for step in (Step(first), Step(second)):
        step.verify(step.run())
    with pytest.raises(ConfigError, match="share_workspace must be a plan"):
        make_plan(share_workspace=True)
