"""`top_k`: the slots of each row's best scores."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mla_dispatch import reference
from mla_dispatch.inputs.arguments import expect, refuse
from mla_dispatch.inputs.batch import Batch, expect_batch
from mla_dispatch.inputs.cache import MAX_SLOTS
from mla_dispatch.ops import values
from mla_dispatch.ops.samples import Draw, Measure
from mla_dispatch.ops.tensors import FP32, INT32, Result, dense_rows, is_dense
from mla_dispatch.problem import Problem


@dataclass(slots=True)
class TopKArgs:
    """A row ends at its visible length, the scores' width or the table's, whichever is least."""

    scores: Tensor  # with any row stride
    batch: Batch
    out: Tensor

    def check_values(self, problem: Problem) -> None:
        batch = self.batch
        values.check_batch(problem, batch, MAX_SLOTS // problem.page_size)
        too_long = values.live_lengths(batch) > self.scores.shape[1]
        values.refuse_any("seq_lens", batch.seq_lens, too_long, "past the width of scores")


TopK = Callable[[TopKArgs], None]


def results(problem: Problem, batch: Batch) -> list[Result]:
    return [((batch.num_tokens, problem.spec.topk), torch.int32)]


def arguments(problem: Problem, device: torch.device, scores: Tensor, batch: Batch, out: Tensor | None) -> TopKArgs:
    tokens = expect_batch(problem, batch, device)
    if not isinstance(scores, Tensor) or scores.dim() != 2:
        refuse("scores", scores, (tokens, "width"), FP32, device)
    expect("scores", scores, (tokens, scores.shape[1]), FP32, device)
    return TopKArgs(dense_rows(scores), batch, target(problem, device, tokens, out))


def target(problem: Problem, device: torch.device, tokens: int, out: Tensor | None) -> Tensor:
    """Where a kernel writes its picks."""
    shape = tokens, problem.spec.topk
    if out is not None and is_dense(expect("out", out, shape, INT32, device)):
        return out
    return torch.empty(shape, dtype=torch.int32, device=device)


def sample(draw: Draw, kernel: TopK) -> Measure:
    page_size, (batch, seen) = draw.problem.page_size, draw.batch()
    scores = draw.normal(draw.tokens, draw.table_width * page_size).float()  # bf16 values, so many ties
    out = scores.new_zeros((draw.tokens, draw.spec.topk), dtype=torch.int32)
    kernel(TopKArgs(scores.clone(), batch, out))

    def measure() -> float:
        rows = (reference.is_exact_top_k(scores[t, :n], pages, page_size, out[t]) for t, (pages, n) in enumerate(seen))
        return 0.0 if all(rows) else math.inf

    return measure
