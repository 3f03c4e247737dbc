"""`top_k`: the slots of each row's best scores."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mla_dispatch import reference
from mla_dispatch.inputs.arguments import expect, refuse
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.inputs.cache import MAX_SLOTS
from mla_dispatch.ops import values
from mla_dispatch.ops.samples import Draw, Measure
from mla_dispatch.ops.scores import expect_selecting, width_of
from mla_dispatch.ops.tensors import FP32, Result, dense_rows, target
from mla_dispatch.problem import Problem


@dataclass(slots=True)
class TopKArgs:
    """Picks as `problem.picking` says. A row ends at its visible keys, the scores' width or the table's, whichever
    is least. A token sees at most `batch.most_seen` tokens and, with groups, no more than its table spans."""

    scores: Tensor  # with any row stride
    batch: Batch
    out: Tensor
    positions: Tensor | None = None  # like `out`; only for a kernel that declares them

    def check_values(self, problem: Problem) -> None:
        batch = self.batch
        values.check_batch(problem, batch, MAX_SLOTS // problem.page_size)
        too_long = problem.visibility.count(values.live_lengths(batch)) > self.scores.shape[1]
        values.refuse_any("seq_lens", batch.seq_lens, too_long, "past the width of scores")


TopK = Callable[[TopKArgs], None]


def results(problem: Problem, batch: Batch) -> list[Result]:
    return [((batch.num_tokens, problem.spec.slot_width), torch.int32)]


def arguments(problem: Problem, device: torch.device, scores: Tensor, batch: Batch, out: Tensor | None) -> TopKArgs:
    tokens = expect_selecting(problem, batch, device)
    if not isinstance(scores, Tensor) or scores.dim() != 2:
        refuse("scores", scores, (tokens, "width"), FP32, device)
    expect("scores", scores, (tokens, scores.shape[1]), FP32, device)
    return TopKArgs(dense_rows(scores), batch, target(out, (tokens, problem.spec.slot_width), device))


def sample(draw: Draw, kernel: TopK) -> Measure:
    problem, (batch, seen), picking = draw.problem, draw.batch(), draw.problem.picking
    scores = draw.normal(draw.tokens, width_of(problem, batch)).float()  # bf16 values, so many ties
    out = scores.new_zeros((draw.tokens, picking.width), dtype=torch.int32)
    kernel(TopKArgs(scores.clone(), batch, out))

    def is_right(token: int, pages: Tensor, tokens: int) -> bool:
        row, rule = scores[token, : draw.keys_seen(tokens)], (picking.count, picking.first, picking.last, picking.group)
        return reference.is_right_selection(row, tokens, pages, problem.page_size, out[token], *rule)

    return lambda: 0.0 if all(is_right(token, *row) for token, row in enumerate(seen)) else math.inf
