import numpy as np
import pytest
import torch

import mla_dispatch as md
from mla_dispatch.inputs import staging
from tests.conformance.rules import DEVICE
from tests.runtime.steps import make_plan, stall

STEPS = 8


@pytest.fixture(scope="module")
def plan():
    return make_plan()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([3, -1, 2**31 - 1], [3, -1, 2**31 - 1]),
        ([[4, 5, 6], [], range(7, 8)], [[4, 5, 6], [0, 0, 0], [7, 0, 0]]),
        (np.arange(6).reshape(2, 3).T, [[0, 3], [1, 4], [2, 5]]),
        (torch.tensor([1, 2]), [1, 2]),
        ([], []),
    ],
)
def test_host_values_arrive_as_int32(plan, values, expected):
    result = plan.upload(values)
    assert (result.tolist(), result.dtype, result.device) == (expected, torch.int32, DEVICE)


def test_out_may_be_part_of_a_static_table(plan):
    table = torch.zeros(3, 4, dtype=torch.int32, device=DEVICE)
    plan.upload([[1, 2], [3]], out=table[:2, :2])
    assert table.tolist() == [[1, 2, 0, 0], [3, 0, 0, 0], [0, 0, 0, 0]]
    with pytest.raises(md.MLADispatchError, match=r"out must be a tensor of shape \[1\]"):
        plan.upload([1], out=table)


@pytest.mark.parametrize("values", [[1.5], [2**31], [2**70], [[1], 2], [[[1]]], "12", 3, None, [True]], ids=repr)
def test_anything_else_is_refused(plan, values):
    with pytest.raises(md.MLADispatchError, match="values must"):
        plan.upload(values)


def lengths_seen_behind_a_stall(plan):
    """The host stages every step from one pinned array of its own, before the GPU has begun the first."""
    source = torch.zeros(64, dtype=torch.int32).pin_memory()
    static, seen = plan.upload(source), torch.zeros(STEPS, 64, dtype=torch.int32, device=DEVICE)
    for _ in range(2):  # the first pass grows the pinned pool, and that may wait for the GPU
        torch.cuda.synchronize()
        stall(0.3)
        stalled = torch.cuda.current_stream().record_event()
        for step in range(STEPS):
            seen[step] = plan.upload(source.fill_(step), out=static)
        ran_ahead = not stalled.query()
    assert ran_ahead
    return seen[:, -1].tolist()


@pytest.mark.gpu
def test_each_step_sees_its_own_metadata(plan):
    assert lengths_seen_behind_a_stall(plan) == list(range(STEPS))


@pytest.mark.gpu
def test_a_single_reused_buffer_would_fail_that(plan, monkeypatch):
    single = torch.zeros(64, dtype=torch.int32).pin_memory()
    monkeypatch.setattr(staging, "_host_buffer", lambda shape, dtype, pinned: single)
    assert lengths_seen_behind_a_stall(plan) == [STEPS - 1] * STEPS


@pytest.mark.gpu
def test_ragged_batches_made_ahead_of_the_gpu_keep_their_own_maps(plan):
    table, lengths = plan.upload([[0], [1]]), plan.upload([9, 9])
    stall(0.2)
    batches = [md.Batch.ragged(table, lengths, [first, STEPS - first]) for first in range(STEPS)]
    assert [int(batch.requests().sum()) for batch in batches] == list(range(STEPS, 0, -1))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_an_upload_under_capture_is_refused(plan):
    with pytest.raises(md.MLADispatchError, match="before capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        plan.upload([1])
