import functools

import pytest
import torch

import mla_dispatch as md
from tests.conformance import data
from tests.conformance.models import HY4_FLASH, LONGCAT, V4
from tests.conformance.rules import BASE, TOPK
from tests.runtime.steps import Step, make_plan, run_step

LENGTHS = [2 * TOPK + 5, 70, 9, TOPK, 200, 3, 64]


def graphs_for(plan, sizes, next_n=1, inference=False):
    """The helper, its cache, and a list that grows whenever Python runs the step."""
    cache, calls = data.poisoned_cache(plan, BASE, 200), []

    def step(batch, *inputs):
        calls.append(batch.num_tokens)
        return run_step(plan, cache, batch, *inputs)

    with torch.inference_mode(inference):
        return md.DecodeGraphs(plan, step, Step(plan, [1]).inputs, sizes, next_n=next_n), cache, calls


def call(graphs, step):
    return graphs(step.batch.block_table, step.batch.seq_lens, step.targets, *step.inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("next_n", [1, 2])
@pytest.mark.parametrize("inference", [False, True])
def test_batches_are_padded_to_the_next_graph(next_n, inference):
    plan = make_plan()
    if not plan.cudagraph:
        pytest.skip("no indexer that can be captured is installed")
    graphs, cache, calls = graphs_for(plan, [4, 1, 6], next_n, inference)
    assert graphs.batch_sizes == (1, 4, 6)
    assert (cache.kv == data.POISON).all()
    assert (cache.index == data.POISON).all()
    calls.clear()
    for requests in (6, 2, 5, 1, 7, 3, 0, 4):
        step = Step(plan, LENGTHS[-requests:] if requests else [], next_n, cache=cache)
        before = cache.kv.clone()
        results = call(graphs, step)
        changed = (cache.kv != before).any(2).flatten().nonzero().flatten()
        assert changed.tolist() == step.targets.sort().values.tolist()
        graphs([[0]], [0], [-1] * next_n, *Step(plan, [0], next_n).inputs)
        step.verify(results)
    assert calls == [7 * next_n]


@pytest.mark.parametrize("on_host", [False, True])
def test_a_plan_that_cannot_be_captured_runs_eagerly(on_host):
    plan = make_plan(backends={"scores": "torch"})
    graphs, cache, calls = graphs_for(plan, [4])
    step = Step(plan, LENGTHS[:3], cache=cache)
    metadata = [t.tolist() if on_host else t for t in (step.batch.block_table, step.batch.seq_lens, step.targets)]
    step.verify(graphs(*metadata, *step.inputs))
    assert (graphs.batch_sizes, calls) == ((), [3])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_sizes": []}, "batch_sizes must be a list"),
        ({"batch_sizes": 8}, "batch_sizes must be a list"),
        ({"batch_sizes": [0, 2]}, "positive integer, got 0"),
        ({"batch_sizes": [40], "next_n": 2}, "80 tokens.*max_tokens=64"),
        ({"examples": torch.zeros(2, 3)}, "examples must be a list"),
        ({"examples": None}, "examples must be a list"),
        ({"plan": None}, "plan must come from"),
        ({"step": None}, "step must be a function"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    make = functools.partial(md.DecodeGraphs, plan=make_plan(), step=print, examples=[], batch_sizes=[1])
    with pytest.raises(md.MLADispatchError, match=message):
        make(**arguments)


def test_inputs_unlike_the_examples_are_refused():
    plan = make_plan()
    graphs, step = graphs_for(plan, [4])[0], Step(plan)
    step.inputs = step.inputs[0].float(), *step.inputs[1:]
    with pytest.raises(md.MLADispatchError, match=r"inputs\[0\] must be .*bfloat16"):
        call(graphs, step)
    step.inputs = step.inputs[1:]
    with pytest.raises(md.MLADispatchError, match="takes 6 inputs"):
        call(graphs, step)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_forbid_capture_gives_its_reason_and_leaves_eager_calls_alone():
    step = Step(make_plan())
    step.plan.forbid_capture("rank 3 cannot")
    assert not step.plan.cudagraph
    with pytest.raises(md.MLADispatchError, match="rank 3 cannot"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        step.run()
    step.verify(step.run())


@pytest.mark.gpu
@pytest.mark.parametrize("next_n", [1, 3])
@pytest.mark.parametrize("shape", [BASE, V4, HY4_FLASH, LONGCAT], ids=str)
def test_drafts_that_overhang_the_table_get_what_they_get_eagerly(shape, next_n):
    plan, scene = make_plan(shape, deterministic=True), data.requests(shape, [12000], next_n)
    cache, query = data.cache_for(plan, shape, scene), data.index_queries(shape, next_n)

    def step(batch, _, *query):
        return plan.new_slots(batch), plan.select(cache, *query, batch).sort(1).values

    graphs, nowhere = md.DecodeGraphs(plan, step, query, [2], next_n=next_n), data.ints([-1] * next_n)
    for pages, overhang in [(45, 0), (5, 2), (40, 1), (40, 900), (5, -1)]:
        table, lengths = scene.table[:, :pages], data.ints([pages * 64 * shape.ratio // shape.group + overhang])
        eager = step(md.Batch.decode(table, lengths, next_n), None, *query)
        assert all(map(torch.equal, graphs(table, lengths, nowhere, *query), eager)), (pages, overhang)
