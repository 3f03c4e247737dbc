"""`scores`: the indexer's score of every key that each token sees."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from mla_dispatch import reference
from mla_dispatch.arithmetic import round_up
from mla_dispatch.formats.base import VECTOR_BYTES
from mla_dispatch.inputs.arguments import expect
from mla_dispatch.inputs.batch import Batch, expect_batch
from mla_dispatch.inputs.cache import Cache
from mla_dispatch.ops import values
from mla_dispatch.ops.samples import Draw, Measure, Scratch
from mla_dispatch.ops.tensors import FP32, Result, dense, if_dense
from mla_dispatch.problem import Problem

QUERY_DTYPES = (torch.bfloat16, torch.float8_e4m3fn)
WEIGHT_DTYPES = (torch.float32, torch.bfloat16)
ROW_ALIGNMENT = VECTOR_BYTES // 4


@dataclass(slots=True)
class ScoresArgs:
    index: Tensor
    q: Tensor
    weights: Tensor  # fp32
    batch: Batch
    out: Tensor | None = None  # its row stride is any multiple of ROW_ALIGNMENT

    def check_values(self, problem: Problem) -> None:
        values.check_batch(problem, self.batch, len(self.index))


# Gives fp32 [T, width], in `out` or in a tensor of the kernel's own.
Scores = Callable[[ScoresArgs], Tensor]


def width_of(problem: Problem, batch: Batch) -> int:
    return batch.block_table.shape[1] * problem.page_size


def results(problem: Problem, batch: Batch) -> list[Result]:
    return [((batch.num_tokens, width_of(problem, batch)), torch.float32)]


def arguments(
    problem: Problem, device: torch.device, cache: Cache, q: Tensor, weights: Tensor, batch: Batch, out: Tensor | None
) -> ScoresArgs:
    spec, tokens = problem.spec, expect_batch(problem, batch, device)
    expect("index_q", q, (tokens, spec.index_heads, spec.index_dim), QUERY_DTYPES, device)
    expect("index_weights", weights, (tokens, spec.index_heads), WEIGHT_DTYPES, device)
    if out is not None:
        expect("out", out, (tokens, width_of(problem, batch)), FP32, device)
        out = None if out.shape[1] % ROW_ALIGNMENT else if_dense(out)
    if weights.dtype is not torch.float32:  # a needless .float() costs 1 us
        weights = weights.float()
    return ScoresArgs(cache.part("index"), dense(q), dense(weights), batch, out)


def sample(draw: Draw, kernel: Scores) -> Measure:
    spec, index, (batch, seen) = draw.spec, draw.filled_index(), draw.batch()
    q = draw.exact(draw.tokens, spec.index_heads, spec.index_dim)
    weights = draw.normal(draw.tokens, spec.index_heads).float()
    width = width_of(draw.problem, batch)
    out = weights.new_zeros(draw.tokens, round_up(width, ROW_ALIGNMENT))[:, :width]
    scores = kernel(ScoresArgs(index, q, weights, batch, out))

    def measure() -> float:
        expected = [reference.score_row(index, pages, n, q[t], weights[t]) for t, (pages, n) in enumerate(seen)]
        actual = [scores[t, :n] for t, (_, n) in enumerate(seen)]
        return reference.relative_error(torch.cat(actual), torch.cat(expected))

    return measure


def warm_up(scratch: Scratch, batch: Batch) -> Iterator[ScoresArgs]:
    spec, tokens = scratch.problem.spec, batch.num_tokens
    weights = scratch.zeros(tokens, spec.index_heads, dtype=torch.float32)
    for dtype in QUERY_DTYPES:
        q = scratch.zeros(tokens, spec.index_heads, spec.index_dim, dtype=dtype)
        yield ScoresArgs(scratch.index, q, weights, batch)
