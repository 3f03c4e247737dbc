"""`new_slots`, `slots_at`, `recent`, `copy_slots` and `merge_attention`."""

from dataclasses import replace

import pytest
import torch

import mla_dispatch as md
from mla_dispatch import reference
from mla_dispatch.errors import InputError
from tests.conformance import data
from tests.conformance.models import GLM_FLASH, V4
from tests.conformance.rules import BASE, DEVICE, Shape
from tests.conformance.verdicts import assert_select
from tests.runtime.steps import Step, make_plan

SMALL_PAGES = Shape(page=4)


def batch_of(lengths, new):
    table, lengths = data.ints([[7, 2, 5], [1, 0, 3]]), data.ints(lengths)
    return md.Batch.decode(table, lengths, new) if isinstance(new, int) else md.Batch.ragged(table, lengths, new)


@pytest.mark.parametrize(
    ("shape", "lengths", "new", "expected"),
    [
        (SMALL_PAGES, [5, 0], 2, [31, 8, -1, -1]),
        (SMALL_PAGES, [13, 1], [2, 3], [23, -1, -1, -1, 4]),  # past the table, and before the first token
        (replace(V4, page=4), [21, 4], [6, 1], [31, -1, -1, -1, 8, -1, 4]),
        (replace(GLM_FLASH, page=4), [5, 1], 1, [8, 4]),
    ],
)
def test_new_slots(shape, lengths, new, expected):
    assert make_plan(shape).new_slots(batch_of(lengths, new)).tolist() == expected


def test_recent_gives_a_window_or_every_entry():
    plan, batch = make_plan(replace(V4, page=4)), batch_of([9, 3], 2)
    assert plan.recent(batch, 3).tolist() == [[9, 10, 11], [10, 11, 20], [4, 5, -1], [4, 5, 6]]
    assert plan.recent(batch).tolist() == [[28, 29, *[-1] * 10]] * 2 + [[-1] * 12] * 2
    assert plan.recent(batch, 1, 2, page_size=2).tolist() == [[5], [5], [2], [2]]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_slots_at_gives_none_outside_the_request(dtype):
    positions = torch.tensor([[0, 8, -1, 9, 2**31 - 1], [5, -7, 11, 12, 3]], dtype=dtype, device=DEVICE)
    slots = make_plan(SMALL_PAGES).slots_at(positions, batch_of([9, 50], 1))
    assert slots.tolist() == [[28, 20, -1, -1, -1], [1, -1, 15, -1, 7]]


def test_picks_replay_under_another_table():
    step = Step(make_plan())
    plan, (*_, index_q, weights, q) = step.plan, step.inputs
    step.run()
    slots, positions = plan.select(step.cache, index_q, weights, step.batch, return_positions=True)
    moved = plan.wrap_cache(step.cache.kv.flip(0), None, scales="pow2")
    there = md.Batch.decode(step.scene.pages - 1 - step.scene.table, step.batch.seq_lens)
    assert torch.equal(plan.attend(moved, q, plan.slots_at(positions, there)), plan.attend(step.cache, q, slots))


@pytest.mark.parametrize(
    "shape", [BASE, V4, Shape(dtype="bf16", strided=True), Shape(rope=0, padded=True, page=16)], ids=str
)
def test_copy_slots_reads_all_before_it_writes(shape):
    plan = make_plan(shape)
    cache, every = data.poisoned_cache(plan, shape, 3), torch.arange(3 * shape.page, device=DEVICE)
    data.fill_kv(cache, shape, every)
    data.fill_index(cache, shape, every)

    def read():
        return torch.cat(
            [
                reference.read_kv(cache.kv, every, shape.latent, shape.rope),
                reference.read_index(cache.index, every[:3]),
            ],
            1,
        )

    expected, last = read(), 3 * shape.page - 1
    expected[[4, 5, 6, last]] = expected[[5, 6, 4, 0]]
    plan.copy_slots(cache, data.ints([5, 6, 4, 0, -1, 9, last + 1]), data.ints([4, 5, 6, last, 8, -1, 7]).long())
    assert torch.equal(read(), expected)


def test_a_groups_key_moves_with_its_last_token():
    plan = make_plan(GLM_FLASH)
    cache, pages = plan.allocate_cache(2), torch.arange(2, device=DEVICE)
    data.fill_index(cache, GLM_FLASH, torch.arange(128, device=DEVICE))
    expected = reference.read_index(cache.index, pages)
    expected[17] = expected[0]
    plan.copy_slots(cache, data.ints([3, 6, 11]), data.ints([71, 75, 76]))
    assert torch.equal(reference.read_index(cache.index, pages), expected)


@pytest.mark.parametrize("with_sink", [False, True])
def test_merged_parts_are_attention_over_all_their_keys(with_sink):
    step = Step(make_plan())
    slots, q = step.run()[0], step.inputs[-1]
    slots[2] = -1
    thirds = torch.arange(slots.shape[1], device=DEVICE) % 3
    parts = [step.plan.attend(step.cache, q, slots.where(thirds == n, -1), return_lse=True) for n in range(4)]
    outs, lses = zip(*parts, strict=True)
    outs[3].fill_(torch.nan)
    lses[3][0] = torch.inf  # as FlashMLA marks an empty row
    sink = data.randn(16, dtype=torch.float32) + 4 if with_sink else None
    out, lse = md.merge_attention(outs, lses, sink=sink)
    expected, expected_lse = reference.attend(step.cache.kv, q, slots, step.plan.spec.softmax_scale, sink=sink)
    assert out.dtype == torch.bfloat16
    assert reference.relative_error(out, expected) < 5e-3
    assert not out[2].any()
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=2e-2)


def test_bad_arguments_are_named():
    plan, batch, part = make_plan(SMALL_PAGES), batch_of([5, 5], 1), data.randn(2, 3, 8)
    lse = part[..., 0].float()
    for message, call in {
        "a part for each other": lambda: md.merge_attention([part, part], [lse]),
        "one or more": lambda: md.merge_attention([], []),
        r"outs\[1\] must": lambda: md.merge_attention([part, part[:1]], [lse, lse]),
        r"lses\[0\] must": lambda: md.merge_attention([part], [lse.double()]),
        "positions must": lambda: plan.slots_at(data.ints([1, 2]), batch),
        "n must": lambda: plan.recent(batch, 0),
        "page_size must": lambda: plan.new_slots(batch, page_size=True),
        "batch must": lambda: plan.new_slots(None),
        "target must": lambda: plan.copy_slots(plan.allocate_cache(1), data.ints([1]), data.ints([1, 2])),
        "num_tokens must": lambda: md.Batch.ragged(batch.block_table, batch.seq_lens, batch.seq_lens, num_tokens=-1),
    }.items():
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.gpu
def test_one_graph_serves_drafts_of_changing_lengths():
    step = Step(make_plan(), [5000, 70, 9], [4, 4, 4])
    step.run()
    plan, counts, graph = step.plan, data.ints([1, 1, 1]), torch.cuda.CUDAGraph()
    batch = md.Batch.ragged(step.scene.table, step.batch.seq_lens, counts, num_tokens=12)

    def run():
        return plan.new_slots(batch), plan.select(step.cache, *step.inputs[3:5], batch)

    plan.warmup()
    with torch.cuda.graph(graph):
        targets, slots = run()
    for new in ([4, 4, 4], [1, 0, 3], [7, 1, 2]):
        counts.copy_(data.ints(new))
        graph.replay()
        padding = 12 - sum(new)
        on_host = plan.new_slots(md.Batch.ragged(step.scene.table, step.batch.seq_lens, new))
        assert targets.tolist() == on_host.tolist() + [-1] * padding
        step.scene.rows = reference.visible_lengths([5000, 70, 9], new) + [(0, 0)] * padding
        assert_select(BASE, step.cache, step.scene, *step.inputs[3:5], slots)
