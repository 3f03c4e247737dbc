"""A step that is captured once, and replayed while its batch changes."""

import random

import pytest
import torch

import mla_dispatch as md
from mla_dispatch import reference
from mla_dispatch.errors import CaptureError
from mla_dispatch.facts import OPS
from tests.conformance import data
from tests.conformance.rules import BASE, DEVICE, Shape, cases, plan_with, require
from tests.conformance.verdicts import assert_attend, assert_select, assert_written

pytestmark = pytest.mark.gpu

ALL_OPS = " ".join(OPS)
REQUESTS, CONTEXT, LAYERS = 4, 6400, 2


class Engine:
    """Static buffers, and a step over them. Every request has a full row of pages; lengths say how many count."""

    def __init__(self, rule, shape, next_n):
        self.shape, self.next_n, self.plan = shape, next_n, plan_with(rule, shape)
        self.scene = data.requests(shape, [CONTEXT] * REQUESTS, next_n, spare_columns=0)
        tokens = REQUESTS * next_n
        require(rule, shape, self.scene.batch.kind, tokens)
        self.tables = self.scene.table.clone()
        self.caches = [data.cache_for(self.plan, shape, self.scene) for _ in range(LAYERS)]
        self.new, self.q = data.new_tokens(shape, tokens), data.queries(shape, tokens)
        self.index_q, self.weights = data.index_queries(shape, tokens)
        self.targets = data.ints([-1] * tokens)
        self.scene.batch.seq_lens.fill_(next_n)

    def step(self):
        results = []
        for cache in self.caches:
            self.plan.write(cache, *self.new, self.targets)
            slots = self.plan.select(cache, self.index_q, self.weights, self.scene.batch)
            results.append((slots, *self.plan.attend(cache, self.q, slots, return_lse=True)))
        return results

    def capture(self):
        self.step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return graph, self.step()

    def draw(self, rng):
        """New lengths, tables, inputs and padding, without a sync."""
        lengths = [rng.choice([0, rng.randint(1, 99), rng.randint(1, CONTEXT), CONTEXT]) for _ in range(REQUESTS)]
        self.scene.rows = reference.visible_lengths(lengths, [self.next_n] * REQUESTS)
        seq_lens = self.scene.batch.seq_lens.copy_(torch.tensor(lengths).pin_memory(), non_blocking=True)
        self.scene.table.copy_(self.tables.roll(rng.randrange(self.tables.numel())).where(seq_lens[:, None] > 0, 10**7))
        last = self.scene.batch.visible(CONTEXT) - 1
        pages = self.scene.table[self.scene.batch.requests(), last.clamp(min=0) // 64]
        self.targets.copy_((pages * 64 + last % 64).where(last >= 0, -1))
        for tensor in (*self.new, self.q, self.index_q):
            tensor.normal_(std=0.7)

    def verify(self, results):
        cache, (slots, out, lse) = self.caches[-1], results[-1]
        assert_written(self.shape, cache, *self.new, self.targets, rest_is_poison=False)
        assert_select(self.shape, cache, self.scene, self.index_q, self.weights, slots)
        assert_attend(self.shape, cache, self.q, slots, out, lse)

    def differs_from_eager(self, results):
        """A device bool. The eager side builds its own Batch, so it shares no schedule with the graph."""
        batch = md.Batch.decode(self.scene.table, self.scene.batch.seq_lens, self.next_n)
        cache, (slots, out, _) = self.caches[-1], results[-1]
        eager = self.plan.select(cache, self.index_q, self.weights, batch)
        # Two equal scores at the cut may go either way, so one pick may differ.
        unmatched = (slots[:, :, None] != eager[:, None, :]).all(2).sum(1).max()
        close = torch.isclose(self.plan.attend(cache, self.q, slots), out, rtol=1e-2, atol=1e-3).all()
        return (unmatched > 1) | ~close


def replay(rule, shape, next_n, times):
    engine, rng = Engine(rule, shape, next_n), random.Random(0)
    if not engine.plan.cudagraph:
        pytest.skip("no indexer that can be captured is installed")
    graph, results = engine.capture()
    wrong = []
    for number in range(times):
        engine.draw(rng)
        graph.replay()
        wrong.append(engine.differs_from_eager(results))
        if number % (times // 4) == 0:
            engine.verify(results)
    assert torch.stack(wrong).nonzero().flatten().tolist() == []


@cases(ALL_OPS, where=lambda rule: rule.cudagraph)
def test_a_thousand_replays(rule, shape):
    replay(rule, shape, 1, 1000)


@cases(ALL_OPS, [BASE, Shape(dtype="bf16")], where=lambda rule: rule.cudagraph)
@pytest.mark.parametrize("next_n", [2, 3])
def test_speculative_replays(rule, shape, next_n):
    replay(rule, shape, next_n, 20)


@cases(ALL_OPS, where=lambda rule: rule.cudagraph)
def test_replay_after_a_second_capture_and_a_larger_eager_call(rule, shape):
    engine = Engine(rule, shape, 1)
    if not engine.plan.cudagraph:
        pytest.skip("no indexer that can be captured is installed")
    graphs, held = [engine.capture(), engine.capture()], engine.plan.workspace_bytes
    large = data.requests(shape, [30000], [500])
    cache = data.cache_for(engine.plan, shape, large)
    slots = engine.plan.select(cache, *data.index_queries(shape, 500), large.batch)
    engine.plan.attend(cache, data.queries(shape, 500), slots)
    assert engine.plan.workspace_bytes == held
    del cache, slots
    torch.cuda.empty_cache()
    squatters = [torch.full((size,), data.POISON, dtype=torch.uint8, device=DEVICE) for size in [512, 1 << 22] * 32]
    rng = random.Random(1)
    for graph, results in reversed(graphs):
        engine.draw(rng)
        graph.replay()
        engine.verify(results)
    assert (torch.cat(squatters) == data.POISON).all()


@cases(ALL_OPS, where=lambda rule: not rule.cudagraph)
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_rule_that_cannot_be_captured_says_so(rule, shape):
    engine = Engine(rule, shape, 1)
    assert not engine.plan.cudagraph
    with pytest.raises(CaptureError, match=rule.id):
        engine.capture()
