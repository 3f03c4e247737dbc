"""Random geometries and batches. The seed is fixed; MLA_DISPATCH_TEST_EXAMPLES asks for more of them."""

import os

import torch
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

from mla_dispatch.facts import OPS
from tests.conformance import data
from tests.conformance.rules import ON_GPU, Shape, cases, op_of, plan_with, serves
from tests.conformance.verdicts import assert_attend, assert_scores, assert_top_k, assert_written

EXAMPLES = int(os.environ.get("MLA_DISPATCH_TEST_EXAMPLES", 6))
MOST = 3000 if ON_GPU else 200

# Each op draws only what it depends on, which keeps the compiles few.
LAYOUT = {"page": st.sampled_from([64, 16, 1, 48, 256]), "strided": st.booleans()}
KV = {"dtype": st.sampled_from(["fp8", "bf16"]), "rope": st.sampled_from([64, 0])}
TOPK = {"topk": st.integers(1, MOST)}
SHAPES = {
    "write": st.builds(Shape, **LAYOUT, **KV),
    "scores": st.builds(Shape, **LAYOUT, index_heads=st.integers(1, 64)),
    "top_k": st.builds(Shape, page=LAYOUT["page"], **TOPK),
    "attend": st.builds(Shape, **LAYOUT, **KV, **TOPK, heads=st.integers(1, 130 if ON_GPU else 18)),
}


@st.composite
def batches(draw):
    lengths = draw(st.lists(st.integers(1, 2 * MOST) | st.integers(-2, 70), min_size=1, max_size=4))
    return lengths, draw(st.integers(1, 5) | st.lists(st.integers(0, 6), min_size=len(lengths), max_size=len(lengths)))


def check(rule, shape, scene):
    plan, op, tokens = plan_with(rule, shape, max_context=4 * MOST + 512), op_of(rule), len(scene.rows)
    if op == "write":
        cache, new = data.poisoned_cache(plan, shape, 40), data.new_tokens(shape, tokens)
        slots = data.ints((torch.randperm(40 * shape.page + 1)[:tokens] - 1).tolist())
        plan.write(cache, *new, slots)
        return assert_written(shape, cache, *new, slots)
    if op == "top_k":
        scores = data.randn(tokens, scene.table.shape[1] * shape.page).float()  # bf16 values, so many tie
        return assert_top_k(shape, scene, scores, plan.top_k(scores, scene.batch))
    cache = data.cache_for(plan, shape, scene)
    if op == "scores":
        q, weights = data.index_queries(shape, tokens)
        return assert_scores(shape, cache, scene, q, weights, plan.scores(cache, q, weights, scene.batch))
    choices = torch.cat([scene.slots, data.ints([-1] * MOST)]).int()
    slots = choices[torch.rand(tokens, len(choices), device=choices.device).argsort(1)[:, : shape.topk]]
    q = data.queries(shape, tokens)
    return assert_attend(shape, cache, q, slots, *plan.attend(cache, q, slots, return_lse=True))


@cases(" ".join(OPS))
def test_random_shapes_and_batches(rule, shape):
    examples = EXAMPLES * (3 if rule.backend == "torch" else 1)

    @settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],  # shrinking would compile for minutes
    )
    @given(SHAPES[op_of(rule)], batches())
    def holds(drawn, batch):
        torch.manual_seed(0)
        assume(serves(rule, drawn, "decode"))
        scene = data.requests(drawn, *batch)
        assume(serves(rule, drawn, scene.batch.kind))
        check(rule, drawn, scene)

    holds()
