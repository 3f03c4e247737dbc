from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

from tests.conformance.rules import BASE, ON_GPU, Shape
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
