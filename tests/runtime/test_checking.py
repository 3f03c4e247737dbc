import pytest

import mla_dispatch as md
from mla_dispatch.errors import InputError
from mla_dispatch.facts import OPS
from tests.conformance import data
from tests.conformance.rules import BASE, cases, op_of, plan_with
from tests.runtime.steps import Step, make_plan


@pytest.mark.parametrize("new", [1, 2, [3, 0, 2, 0]])
def test_padding_and_garbage_in_unused_entries_pass(new):
    step = Step(make_plan(check=True), [200, 0, 64, -4], new)
    step.verify(step.run())


@cases(" ".join(OPS))
def test_a_slot_or_page_outside_the_cache_is_reported_before_the_kernel_runs(rule, shape):
    plan = plan_with(rule, shape, check=True)
    step, op = Step(plan, [200, 70], shape=shape), op_of(rule)
    cache, (*new, index_q, weights, q) = step.cache, step.inputs
    past, before = cache.num_pages * 64, data.as_bytes(cache.kv).clone()
    slots = data.ints([[-1] * shape.topk] * 2)
    step.targets[1], step.scene.table[1, 1], slots[1, 5] = past, -2, past
    call, message = {
        "write": (lambda: plan.write(cache, *new, step.targets), rf"slots\[1\] is {past}, outside"),
        "scores": (lambda: plan.scores(cache, index_q, weights, step.batch), r"block_table\[1, 1\] is -2"),
        "top_k": (lambda: plan.top_k(weights.repeat(1, 4), step.batch), r"block_table\[1, 1\] is -2"),
        "attend": (lambda: plan.attend(cache, q, slots), rf"slots\[1, 5\] is {past}, outside"),
    }[op]
    with pytest.raises(md.MLADispatchError, match=message):
        call()
    assert data.as_bytes(cache.kv).equal(before)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda step: step.targets.fill_(70), "70 more than once"),
        (lambda step: step.targets[2:].fill_(-2), r"slots\[2\] is -2"),
        (lambda step: step.scene.table[2, :1].fill_(step.cache.num_pages), r"block_table\[2, 0\]"),
        (lambda step: step.batch.seq_lens[1:].fill_(10**6), r"seq_lens\[1\] is 1000000, above .*2 entries"),
        (lambda step: step.batch.seq_lens[:1].fill_(step.scene.table.shape[1] * 64 + 1), "that block_table spans"),
    ],
)
def test_other_faults_are_named(spoil, message):
    step = Step(make_plan(check=True))
    spoil(step)
    with pytest.raises(md.MLADispatchError, match=message):
        step.run()


@pytest.mark.parametrize(("value", "checked"), [("1", True), ("0", False), ("", False)])
def test_the_variable_turns_it_on(monkeypatch, value, checked):
    monkeypatch.setenv("MLA_DISPATCH_CHECK", value)
    plan = make_plan()
    assert ("checking mode" in plan.explain()) == checked
    assert not (checked and plan.cudagraph)


@pytest.mark.parametrize("new", [[3, 2], 2, "on the device"], ids=str)
def test_lengths_that_leave_out_the_new_tokens(new):
    plan, table, lengths = make_plan(check=True), data.ints([[0], [1]]), data.ints([1, 1])
    if new == "on the device":
        batch = md.Batch.ragged(table, lengths, data.ints([3, 2]), num_tokens=6)
    else:
        batch = (md.Batch.decode if new == 2 else md.Batch.ragged)(table, lengths, new)
    query = data.index_queries(BASE, batch.num_tokens)
    for call in (lambda: plan.select(plan.allocate_cache(2), *query, batch), lambda: plan.new_slots(batch)):
        with pytest.raises(InputError, match=r"seq_lens\[0\] is 1, .*must count them"):
            call()
