from dataclasses import replace

import pytest
import torch

import mla_dispatch as md
from mla_dispatch.problem import LIMITS, PlanOptions
from tests.conformance import data
from tests.conformance.models import GLM_FLASH, V4
from tests.conformance.rules import BASE, DEVICE, TOPK, Shape
from tests.runtime.steps import Step, make_plan

SPOILS = {
    "dtype": lambda tensor: tensor.double(),
    "device": lambda tensor: tensor.to("meta"),
    "rank": lambda tensor: tensor[None],
    "layout": lambda tensor: tensor.to_sparse(),
    "type": lambda tensor: [0],
}
ARGUMENTS = {
    "write": ["latent", "rope", "index_key", "slots"],
    "scores": ["index_q", "index_weights", "out"],
    "top_k": ["scores", "out"],
    "select": ["index_q", "index_weights", "out"],
    "attend": ["q", "slots", "out"],
}


@pytest.fixture(scope="module")
def step():
    return Step(make_plan())


def good_arguments(step, op):
    latent, rope, key, index_q, weights, q = step.inputs
    scores, slots = weights.new_zeros(3, step.scene.table.shape[1] * 64), step.targets.new_zeros(3, TOPK)
    indexer = {"cache": step.cache, "index_q": index_q, "index_weights": weights, "batch": step.batch}
    return {
        "write": {"cache": step.cache, "latent": latent, "rope": rope, "index_key": key, "slots": step.targets},
        "scores": {**indexer, "out": scores},
        "top_k": {"scores": scores, "batch": step.batch, "out": slots},
        "select": {**indexer, "out": slots},
        "attend": {"cache": step.cache, "q": q, "slots": slots, "out": q[..., :512].clone()},
    }[op]


@pytest.mark.parametrize(("op", "name"), [(op, name) for op, names in ARGUMENTS.items() for name in names])
def test_a_wrong_tensor_is_named_and_nothing_is_written(step, op, name):
    arguments, before = good_arguments(step, op), (step.cache.kv.clone(), step.cache.index.clone())
    good = arguments[name]
    short = [good[..., 1:]] if good.dim() > 1 and name != "scores" else []
    if name == "slots" and op == "attend":  # which may be narrower
        short = [good.repeat(1, 2)]
    for bad in [spoil(good) for spoil in SPOILS.values()] + short:
        with pytest.raises(md.MLADispatchError, match=f"^{name} must be a tensor of shape .* got "):
            getattr(step.plan, op)(**{**arguments, name: bad})
    assert step.cache.kv.equal(before[0])
    assert step.cache.index.equal(before[1])


@pytest.mark.parametrize("op", ARGUMENTS)
def test_more_tokens_than_planned(step, op):
    with pytest.raises(md.MLADispatchError, match=r"has 3 tokens.*max_tokens=2"):
        getattr(make_plan(max_tokens=2), op)(**good_arguments(step, op))


@pytest.mark.parametrize("op", ["scores", "top_k", "select"])
def test_more_context_than_planned_or_no_batch(step, op):
    with pytest.raises(md.MLADispatchError, match=r"max_context=128; pass block_table\[:, :2\]"):
        getattr(make_plan(max_context=128), op)(**good_arguments(step, op))
    with pytest.raises(md.MLADispatchError, match="batch must come from"):
        getattr(step.plan, op)(**{**good_arguments(step, op), "batch": step.scene.table})


@pytest.mark.parametrize("op", ["write", "scores", "select", "attend"])
def test_a_cache_that_does_not_fit(step, op):
    partial = (None, step.cache.index) if op in ("write", "attend") else (step.cache.kv, None)
    for cache, message in [
        (step.cache.kv, "cache must come from"),
        (make_plan(Shape(page=16)).allocate_cache(1), "pages of 64.*got .*pages of 16"),
        (step.plan.wrap_cache(*partial), "cache has no (kv|index) part"),
    ]:
        with pytest.raises(md.MLADispatchError, match=message):
            getattr(step.plan, op)(**{**good_arguments(step, op), "cache": cache})


@pytest.mark.parametrize("name", LIMITS)
def test_sizes_past_the_limits_are_refused_at_once(name):
    fields = {"num_heads": 16, "index_heads": 64, "topk": 64, "softmax_scale": 0.1}
    fields, options = fields | {"candidate_blocks": 1, "candidate_block_size": 1}, {}
    (options if name in PlanOptions().plan_options() else fields)[name] = LIMITS[name] + 2
    with pytest.raises(md.MLADispatchError, match=f"{name} is .* above the limit"):
        md.plan(md.ModelSpec(**fields), device=DEVICE, **options)


def test_the_workspace_is_bounded_and_never_grows():
    plan = make_plan(max_tokens=8192, max_context=300_000, score_bytes=8 << 20)
    held = plan.workspace_bytes
    assert 4 * 300_000 <= held <= 16 << 20
    data.poisoned_cache(plan, Shape(strided=True), 2)
    Step(plan, new=[30, 2, 9], shape=BASE).run()
    assert plan.workspace_bytes == held


@pytest.mark.parametrize("made", [False, True])
@pytest.mark.parametrize("used", [False, True])
def test_inference_mode_autograd_and_autocast_do_not_matter(made, used):
    with torch.inference_mode(made):
        step = Step(make_plan())
    if not made:
        for tensor in step.inputs:
            tensor.requires_grad_()
    with torch.inference_mode(used), torch.autocast(DEVICE.type, torch.float16):
        results = step.run()
    assert not any(result.requires_grad for result in results)
    step.verify(results)


def test_a_plan_goes_in_and_out_of_inference_mode():
    step = Step(make_plan(backends={"scores": "torch"}))
    for inference in (True, False, True):
        with torch.inference_mode(inference):
            results = step.run()
        step.verify(results)


@pytest.mark.parametrize("op", [op for op, names in ARGUMENTS.items() if "out" in names])
def test_an_out_whose_elements_share_memory_is_refused(step, op):
    arguments = good_arguments(step, op)
    out = arguments["out"]
    for overlapping in (out[:1].expand_as(out), out.as_strided(out.shape, (8, *out.stride()[1:]))):
        with pytest.raises(md.MLADispatchError, match="out has elements that share memory"):
            getattr(step.plan, op)(**arguments | {"out": overlapping})


@pytest.mark.parametrize("shape", [BASE, V4], ids=str)
def test_attention_may_overwrite_its_query(shape):
    plan = make_plan(shape, deterministic=True)
    scene = data.requests(shape, [300, 70], 2)
    cache, slots = data.cache_for(plan, shape, scene), plan.recent(scene.batch)[:, :64]
    q = data.queries(shape, 4)
    expected = plan.attend(cache, q, slots)
    out = q[..., :512].contiguous()
    assert plan.attend(cache, out if shape is V4 else (out, q[..., 512:]), slots, out=out) is out
    assert torch.equal(out, expected)


def test_one_tensor_for_two_results_is_refused(step):
    arguments = good_arguments(step, "select")
    with pytest.raises(md.MLADispatchError, match="one tensor for two results"):
        step.plan.select(**arguments | {"out": (arguments["out"],) * 2}, return_positions=True)


def test_what_the_plan_was_not_made_for_is_refused_by_name(step):
    plan, attending, selecting = step.plan, good_arguments(step, "attend"), good_arguments(step, "select")
    no_indexer = make_plan(replace(V4, index_heads=0, topk=0))
    pool, q = no_indexer.allocate_cache(1), data.queries(V4, 3)
    grouped = make_plan(GLM_FLASH)
    per_token = grouped.wrap_cache(None, step.cache.index)
    for message, call in {
        "sinks=True": lambda: plan.attend(**attending, sink=step.inputs[4][0, :16]),
        "has no window": lambda: plan.attend(**attending, window=(step.cache, attending["slots"])),
        r"q\[1\] must": lambda: plan.attend(**attending | {"q": (attending["q"][..., :512], None)}),
        "has no candidates": lambda: plan.select(**selecting, return_candidates=True),
        "has no indexer": lambda: no_indexer.select(pool, None, None, step.batch),
        "takes one list": lambda: no_indexer.attend(pool, q, attending["slots"], window=(pool, attending["slots"])),
        "window must be a pair": lambda: no_indexer.attend(pool, q, None, window=pool),
        "pass index=False": lambda: plan.allocate_cache(1, page_size=256),
        "has 16 keys": lambda: grouped.select(per_token, *data.index_queries(GLM_FLASH, 3), step.batch),
    }.items():
        with pytest.raises(md.MLADispatchError, match=message):
            call()
