import threading

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import mla_dispatch as md
from mla_dispatch.runtime.executor import Executor
from tests.conformance.rules import Shape
from tests.runtime.steps import LENGTHS, Step, make_plan, run_step


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize("new", [1, 2, [5, 0, 3]], ids=["decode", "speculative", "ragged"])
@pytest.mark.parametrize("inside", [False, True], ids=["batch_outside", "batch_inside"])
def test_a_step_is_one_graph(new, inside):
    def with_own_batch(plan, cache, batch, *inputs):
        make = md.Batch.decode if isinstance(new, int) else md.Batch.ragged
        return run_step(plan, cache, make(batch.block_table, batch.seq_lens, new), *inputs)

    step = Step(make_plan(), new=new)
    step.verify(step.run(compiled(with_own_batch if inside else run_step)))


@pytest.mark.parametrize("shape", [Shape(), Shape(strided=True)], ids=str)
def test_inductor_writes_the_cache_in_place(shape, monkeypatch):
    def ragged_step(plan, cache, batch, *inputs):
        return run_step(plan, cache, md.Batch.ragged(batch.block_table, batch.seq_lens, [2, 1, 4]), *inputs)

    def spy(self, args):
        written.append((args.kv.data_ptr(), args.index.data_ptr()))
        write(self, args)

    step, written, write = Step(make_plan(shape), new=[2, 1, 4], shape=shape), [], Executor.write
    monkeypatch.setattr(Executor, "write", spy)
    step.verify(step.run(compiled(ragged_step, "inductor")))
    assert written == [(step.cache.kv.data_ptr(), step.cache.index.data_ptr())]


@pytest.mark.parametrize("dtype", ["fp8", "bf16"])
def test_layers_that_are_slices_of_one_pool(dtype):
    shape = Shape(dtype=dtype)
    plan = make_plan(shape)
    pool = plan.allocate_cache(200)
    layers = [plan.wrap_cache(pool.kv[first::2], pool.index[first::2]) for first in range(2)]
    steps = [Step(plan, shape=shape, cache=cache) for cache in layers]
    results = compiled(lambda: [step.run() for step in steps], "inductor")()
    for step, result in zip(steps, results, strict=True):
        step.verify(result)


def test_new_batches_and_plans_do_not_recompile():
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(run_step, counter, dynamic=True)
    for lengths, new in [([300, 70, 9], [5, 1, 1]), ([90, 700, 9, 40, 8], [2, 9, 0, 4, 4]), ([500, 20], [20, 3])]:
        step = Step(make_plan(), lengths, new)
        step.verify(step.run(function))
    assert counter.frame_count == 1


def test_the_halves_of_select_and_out_with_inputs_that_require_grad():
    def halves(plan, cache, batch, targets, latent, rope, key, index_q, weights, q):
        plan.write(cache, latent, rope, None, targets)
        plan.write(cache, None, None, key, targets)
        plan.top_k(plan.scores(cache, index_q, weights, batch), batch, out=slots)
        plan.attend(cache, q, slots, out=out)

    step = Step(make_plan())
    slots = step.targets.new_empty(len(LENGTHS), step.shape.topk)
    out = step.inputs[0].new_empty(len(LENGTHS), step.shape.heads, 512)
    for tensor in step.inputs:
        tensor.requires_grad_()
    step.run(compiled(halves))
    step.verify((slots, out))


def test_a_wrong_argument_is_still_our_error():
    step = Step(make_plan())
    step.inputs = *step.inputs[:-1], step.inputs[-1].float()
    with pytest.raises(md.MLADispatchError, match="q must be"):
        step.run(compiled(run_step))


def test_eager_calls_go_on_while_another_thread_compiles():
    step, results = Step(make_plan()), []

    def backend(graph, _):
        thread = threading.Thread(target=lambda: results.append(step.run()))
        thread.start()
        thread.join()
        return graph

    compiled(lambda x: x + 1, backend)(torch.ones(1))
    step.verify(results[0])


@pytest.mark.gpu
def test_a_compiled_step_can_be_captured():
    step, function = Step(make_plan()), compiled(run_step, "inductor")
    if not step.plan.cudagraph:
        pytest.skip("no indexer that can be captured is installed")
    step.run(function)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step.run(function)
    for tensor in step.inputs:
        tensor.neg_()
    graph.replay()
    step.verify(results)


@pytest.mark.gpu
def test_reduce_overhead_mode():
    step, function = Step(make_plan()), compiled(run_step, "inductor", mode="reduce-overhead")
    if not step.plan.cudagraph:
        pytest.skip("no indexer that can be captured is installed")
    torch._dynamo.mark_static_address(step.cache.kv)
    torch._dynamo.mark_static_address(step.cache.index)
    for _ in range(4):
        for tensor in step.inputs:
            tensor.neg_()
        step.verify(step.run(function))
