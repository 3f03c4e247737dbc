"""Each path of the CUDA top-k."""

from dataclasses import replace

import pytest
import torch

import mla_dispatch as md
from mla_dispatch import reference
from mla_dispatch.ops.top_k import TopKArgs
from mla_dispatch.problem import Problem
from mla_dispatch.runtime.executor import bind
from tests.kernels.bindings import binding_for

pytestmark = pytest.mark.gpu

UNTOUCHED = -7
SCORES = {
    "spread": lambda x: x,
    "offset": lambda x: x + 1e5,
    "bf16": lambda x: (x + 12).bfloat16().float(),
    "heavy tail": lambda x: (3 * x).exp(),
    "outliers": lambda x: x.where(x < 3, 1e6 * x),
    "runs": lambda x: x[:, ::128].repeat_interleave(128, 1)[:, : x.shape[1]] + x / 100,
    "equal": lambda x: x * 0,  # zeros of both signs
    "narrow": lambda x: 1 + x * 1e-6,
    "subnormal": lambda x: x * 1e-41,
    "huge": lambda x: x * 1e38,
    "few values": lambda x: x.relu().round(),
    "negative": lambda x: -x.abs() - 1,
    "rising": lambda x: x.sort().values,
    "infinite": lambda x: x.sign() * torch.inf,
    "masked": lambda x: x.where(x > 0, -1e30),
    "minus infinity": lambda x: x.where(x > 2.5, -torch.inf),
    "nan": lambda x: x.where(x < 1.9, -torch.nan),
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def kernel_for(device, topk=2048, deterministic=False, as_sm=None):
    problem = Problem(md.ModelSpec(16, 64, topk, 0.1), "bf16", deterministic=deterministic, max_context=1 << 20)
    return bind("cuda.top_k", binding_for(problem, device, as_sm))


def force_team(monkeypatch, size):
    def cluster(tokens, width, resident):
        if size > 1 and not resident.get(size):
            pytest.skip(f"the top-k has no clusters of {size} on this GPU")
        return size

    monkeypatch.setattr("mla_dispatch.kernels.cuda.portable.top_k.cluster_size", cluster)
    monkeypatch.setattr(
        "mla_dispatch.kernels.cuda.portable.top_k_pooled.pool_size", lambda tokens, width, sms: min(size, sms // tokens)
    )


def batch_of(lengths, device):
    table = torch.rand(len(lengths), max(lengths) // 64 + 1, device=device).argsort(1).int()
    return md.Batch.decode(table, torch.tensor(lengths, dtype=torch.int32, device=device))


def picked(run, scores, batch, topk=2048):
    slots = torch.full((len(scores), topk), UNTOUCHED, dtype=torch.int32, device=scores.device)
    run(TopKArgs(scores, batch, slots))
    return slots


def expected_slots(scores, batch, topk=2048):
    """In the order of their positions, with ties going to the earlier one."""
    columns = torch.arange(scores.shape[1], device=scores.device)
    seen = columns < batch.seq_lens[:, None]
    values = scores.double().nan_to_num(nan=2e300, posinf=1e300, neginf=-1e300).where(seen, -2e300) + 0.0
    best = values.sort(descending=True, stable=True).indices[:, :topk].sort().values
    slots = torch.stack(
        [reference.slots_of(pages, row, 64) for pages, row in zip(batch.block_table, best, strict=True)]
    )
    return slots.where(seen.gather(1, best), -1).int()


def assert_same_picks(slots, expected, ordered, label):
    assert torch.equal(slots < 0, expected < 0), label
    assert torch.equal(*((slots, expected) if ordered else (slots.sort().values, expected.sort().values))), label


@pytest.mark.parametrize("team", [1, 2, 3, 8, 16])
@pytest.mark.parametrize("as_sm", [None, 80])
@pytest.mark.parametrize(("topk", "deterministic"), [(2048, False), (1, True), (2176, True), (4096, True)])
def test_any_scores(device, monkeypatch, team, as_sm, topk, deterministic):
    force_team(monkeypatch, team)
    run = kernel_for(device, topk, deterministic, as_sm)
    batch = batch_of([-1, 2, topk, topk + 1, 8189, 8192, 8193, 30001, 131072, 200003], device)
    for kind, shape in SCORES.items():
        scores = shape(torch.randn(batch.num_tokens, 200003, device=device))  # an odd stride misaligns the rows
        assert_same_picks(picked(run, scores, batch, topk), expected_slots(scores, batch, topk), deterministic, kind)


@pytest.mark.parametrize(("short", "long"), [(150, 0), (150, 1), (150, 9), (30, 2), (100, 16)])
def test_a_few_rows_far_longer_than_the_rest(device, short, long):
    lengths = torch.cat([torch.randint(6000, (short,)), torch.randint(950_000, 1_000_000, (long,))])
    batch = batch_of([*lengths[torch.randperm(short + long)].tolist(), 1 << 19], device)
    scores = torch.randn(batch.num_tokens, batch.block_table.shape[1] * 64, device=device)
    slots = picked(kernel_for(device), scores, batch)
    for first in range(0, len(scores), 16):
        rows = slice(first, first + 16)
        part = md.Batch.decode(batch.block_table[rows], batch.seq_lens[rows])
        assert_same_picks(slots[rows], expected_slots(scores[rows], part), False, first)


@pytest.mark.parametrize("as_sm", [None, 80, 120])
def test_batches_of_any_size_follow_each_other(device, as_sm):
    """Each has another size of team, and finds the counters as the last one left them."""
    run, lengths = kernel_for(device, as_sm=as_sm), [70001, 100, 13200, 9000, 24577, 0, 131072]
    for tokens in (1, 9, 2, 66, 7, 30, 200, 8, 44, 1):
        batch = batch_of([lengths[row % len(lengths)] for row in range(tokens)], device)
        scores = torch.randn(tokens, batch.block_table.shape[1] * 64, device=device)
        assert_same_picks(picked(run, scores, batch), expected_slots(scores, batch), False, tokens)


@pytest.mark.parametrize("as_sm", [80, 120])
def test_a_team_need_not_be_resident_at_once(device, as_sm):
    binding = binding_for(Problem(md.ModelSpec(16, 64, 2048, 0.1), "bf16"), device, as_sm)
    run = bind("cuda.top_k", replace(binding, gpu=binding.gpu.model_copy(update={"sm_count": 1024})))
    batch, scores = batch_of([70001, 100] * 32, device), torch.randn(64, 70016, device=device)
    assert_same_picks(picked(run, scores, batch), expected_slots(scores, batch), False, "16 blocks a row")


@pytest.mark.parametrize("as_sm", [None, 120])
@pytest.mark.parametrize("stale", [[0, 0, 0, 0], [5000, 100, 70001, 131072], [2**31 - 1, -5, 9000, 3000]])
def test_lengths_that_the_kernel_before_is_still_writing(device, stale, as_sm):
    if torch.cuda.get_device_capability(device) < (9, 0):
        pytest.skip("kernels overlap only from SM90 on")
    from tests.kernels.late_write import copy_late

    run, batch = kernel_for(device, 2048, True, as_sm), batch_of([5001, 40000, 70000, 140000], device)
    scores, fresh = torch.randn(4, 140000, device=device), batch.seq_lens.clone()
    expected, slots = expected_slots(scores, batch), picked(run, scores, batch).fill_(UNTOUCHED)
    batch.seq_lens.copy_(torch.tensor(stale))
    copy_late(batch.seq_lens, fresh)
    run(TopKArgs(scores, batch, slots))
    assert torch.equal(slots, expected)


@pytest.mark.parametrize("as_sm", [None, 80, 120])
@pytest.mark.parametrize("deterministic", [False, True])
def test_it_stays_in_its_own_memory_while_another_stream_changes_its_inputs(device, deterministic, as_sm):
    run, batch = kernel_for(device, 2048, deterministic, as_sm), batch_of([9000, 70000, 131072, 200000], device)
    scores = torch.randn(4, 200000, device=device)
    others = [shape(scores) for shape in SCORES.values()]
    lengths = torch.randint(200000, (7, 4), dtype=torch.int32, device=device)
    guarded = torch.full((6, 2048), UNTOUCHED, dtype=torch.int32, device=device)
    streams, graphs = [torch.cuda.Stream(device) for _ in range(2)], [torch.cuda.CUDAGraph() for _ in range(2)]
    with torch.cuda.graph(graphs[0]):
        for _ in range(200):
            run(TopKArgs(scores, batch, guarded[1:5]))
    with torch.cuda.graph(graphs[1]):
        for turn in range(1000):
            torch.add(others[turn % len(others)], 0, out=scores)
            torch.add(lengths[turn % len(lengths)], 0, out=batch.seq_lens)
    for _ in range(10):
        for stream, graph in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize(device)
    assert (guarded[[0, 5]] == UNTOUCHED).all()
    assert_same_picks(picked(run, scores, batch), expected_slots(scores, batch), deterministic, "afterwards")
