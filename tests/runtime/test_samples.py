"""The doctor's samples must pass right kernels at any geometry, and catch wrong ones."""

import math
from dataclasses import replace

import pytest
import torch

import mla_dispatch as md
from mla_dispatch.facts import ROUTES
from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.samples import Call
from mla_dispatch.ops.workspace import Workspace
from mla_dispatch.problem import CacheTraits, Problem, Shard
from mla_dispatch.runtime.executor import bind
from mla_dispatch.runtime.trial import run_sample

CPU = torch.device("cpu")
SPEC = md.ModelSpec(num_heads=4, index_heads=8, topk=48, softmax_scale=0.1)
PLAIN = Problem(SPEC, "fp8_ds_mla", page_size=16)
WRAPPED = replace(PLAIN, spec=replace(SPEC, rope_dim=0), traits=CacheTraits("arbitrary", True, True))
V4 = replace(SPEC, kv_lora_rank=448, value_dim=512, sinks=True, window=20, index_ratio=4)
NEWER = [
    Problem(V4, "fp8_v4", traits=CacheTraits(strided_pages=True, other_page_size=True)),
    Problem(replace(V4, candidate_blocks=9, candidate_block_size=8), "bf16"),
    Problem(replace(V4, index_heads=0, topk=0), "fp8_v4", page_size=2),
    replace(PLAIN, spec=replace(SPEC, index_ratio=4, index_groups="tail")),
    replace(PLAIN, spec=replace(SPEC, index_ratio=4, index_groups="own")),
    replace(PLAIN, spec=replace(SPEC, index_first=3, index_last=20)),
    replace(PLAIN, shard=Shard("context", 1, 3, 4)),
]


def error_of(problem, route, spoil=lambda kernel: kernel):
    kernel = bind(f"torch.{ROUTES[route][0]}", Binding(problem, CPU, None, None, Workspace(CPU), False))
    return run_sample(problem, CPU, Call(route, tokens=6, context=133), spoil(kernel))()


@pytest.mark.parametrize("problem", [PLAIN, WRAPPED, Problem(SPEC, "bf16", page_size=1, max_context=3), *NEWER])
def test_right_kernels_pass(problem):
    assert [route for route in problem.routes if not error_of(problem, route) < 3e-3] == []


def test_an_fp4_cache_is_written_exactly():
    assert error_of(replace(PLAIN, index_format="fp4"), "write") == 0


def test_the_callers_defaults_change_nothing():
    expected = [error_of(PLAIN, route) for route in PLAIN.routes]
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode():
            assert [error_of(PLAIN, route) for route in PLAIN.routes] == expected
    finally:
        torch.set_default_dtype(torch.float32)


def writes_padding_to_slot_zero(kernel):
    return lambda args: kernel(replace(args, slots=args.slots.clamp(min=0)))


def ignores_the_sign_of_weights(kernel):
    return lambda args: kernel(replace(args, weights=args.weights.abs()))


def picks_the_worst(kernel):
    return lambda args: kernel(replace(args, scores=-args.scores))


def gives_lse_in_base_two(kernel):
    return lambda args: (kernel(args)[0], kernel(args)[1] / math.log(2))


def keeps_only_exponents(kernel):
    def run(args):
        kv = args.kv.clone()
        kv[..., 512:528].view(torch.int32).bitwise_and_(0x7F800000)
        return kernel(replace(args, kv=kv))

    return run


@pytest.mark.parametrize(
    ("route", "spoil"),
    [
        ("write", writes_padding_to_slot_zero),
        ("scores.ragged", ignores_the_sign_of_weights),
        ("top_k", picks_the_worst),
        ("attend", gives_lse_in_base_two),
        ("attend", keeps_only_exponents),
    ],
)
def test_wrong_kernels_are_caught(route, spoil):
    assert error_of(WRAPPED, route, spoil) > 0.05
