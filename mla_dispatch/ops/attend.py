"""`attend`: attention over the rows at each token's slots."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from mla_dispatch import reference
from mla_dispatch.inputs.arguments import expect, expect_rows, within_plan
from mla_dispatch.inputs.cache import Cache
from mla_dispatch.ops import values
from mla_dispatch.ops.samples import Draw, Measure, Scratch
from mla_dispatch.ops.tensors import BF16, FP32, INT32, Result, dense, if_dense
from mla_dispatch.problem import Problem


@dataclass(slots=True)
class AttendArgs:
    kv: Tensor
    q: Tensor
    slots: Tensor
    out: Tensor | None = None
    want_lse: bool = False

    def check_values(self, problem: Problem) -> None:
        values.check_slots("slots", self.slots, self.kv)


# Gives the output, in `out` or in a tensor of the kernel's own, and the LSE if it is wanted.
Attend = Callable[[AttendArgs], tuple[Tensor, Tensor | None]]


def results(problem: Problem, tokens: int, want_lse: bool) -> list[Result]:
    spec = problem.spec
    out: Result = (tokens, spec.num_heads, spec.kv_lora_rank), torch.bfloat16
    return [out, ((tokens, spec.num_heads), torch.float32)] if want_lse else [out]


def arguments(
    problem: Problem,
    device: torch.device,
    cache: Cache,
    q: Tensor,
    slots: Tensor,
    want_lse: bool,
    out: Tensor | None,
    lse_out: Tensor | None,
) -> AttendArgs:
    spec = problem.spec
    tokens = within_plan(problem, "q", expect_rows("q", q, (spec.num_heads, spec.head_dim), BF16, device))
    expect("slots", slots, (tokens, spec.topk), INT32, device)
    if lse_out is not None:
        expect("out[1]", lse_out, (tokens, spec.num_heads), FP32, device)
    if out is not None:
        expect("out", out, (tokens, spec.num_heads, spec.kv_lora_rank), BF16, device)
    return AttendArgs(cache.part("kv"), dense(q), dense(slots), if_dense(out), want_lse)


def sample(draw: Draw, kernel: Attend) -> Measure:
    spec, kv = draw.spec, draw.filled_kv()
    q = draw.normal(draw.tokens, spec.num_heads, spec.head_dim, std=1 / (spec.softmax_scale * spec.head_dim**0.5))
    slots = torch.full((draw.tokens, spec.topk), -1, dtype=torch.int32, device=draw.device)
    for token in range(draw.tokens):
        count = 0 if token == 2 else min(spec.topk, draw.slots) // (1 + token % 3)
        slots[token, draw.shuffled(spec.topk)[:count]] = draw.shuffled(draw.slots)[:count]
    out, lse = kernel(AttendArgs(kv, q, slots, want_lse=True))

    def measure() -> float:
        expected, expected_lse = reference.attend(kv, q, slots, spec.softmax_scale, spec.kv_lora_rank)
        empty = expected_lse.isinf()
        if lse is None or not torch.equal(lse == -math.inf, empty):
            return math.inf
        return max(reference.relative_error(out, expected), reference.relative_error(lse[~empty], expected_lse[~empty]))

    return measure


def warm_up(scratch: Scratch, tokens: int) -> Iterator[AttendArgs]:
    spec = scratch.problem.spec
    q, slots = scratch.zeros(tokens, spec.num_heads, spec.head_dim), scratch.zeros(tokens, spec.topk, dtype=torch.int32)
    for want_lse in (False, True):
        yield AttendArgs(scratch.kv, q, slots, want_lse=want_lse)
