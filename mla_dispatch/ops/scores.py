"""`scores`: the indexer's score of every key that each token sees."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from math import inf

import torch
from torch import Tensor

from mla_dispatch import reference
from mla_dispatch.arithmetic import round_up
from mla_dispatch.errors import InputError
from mla_dispatch.formats.base import VECTOR_BYTES
from mla_dispatch.inputs.arguments import expect, expect_out
from mla_dispatch.inputs.batch import Batch, expect_batch
from mla_dispatch.inputs.cache import Cache
from mla_dispatch.ops import values
from mla_dispatch.ops.samples import Draw, Measure, Scratch
from mla_dispatch.ops.tensors import FP32, Result, dense, if_dense
from mla_dispatch.problem import Problem

QUERY_DTYPES = (torch.bfloat16, torch.float8_e4m3fn)
WEIGHT_DTYPES = (torch.float32, torch.bfloat16)
ROW_ALIGNMENT = VECTOR_BYTES // 4
SCHEDULE_ROWS = (
    32,
    1024,
)  # a vendor's scheduler is compiled for each multiple of the first, and is given at most the last


@dataclass(slots=True)
class ScoresArgs:
    index: Tensor
    q: Tensor
    weights: Tensor  # fp32
    batch: Batch
    out: Tensor | None = None  # its row stride is any multiple of ROW_ALIGNMENT
    # int32 [T, candidate_blocks]. Column c * size + j then scores key candidates[t, c] * size + j, and is -inf if the
    # block is negative or the token does not see that key.
    candidates: Tensor | None = None
    least_keys: int = 0  # a token that sees fewer needs no scores
    # Only for a kernel that declares `selects`: it then picks as well, with `out` as a flat buffer of one row or more.
    slots: Tensor | None = None
    positions: Tensor | None = None
    # A kernel whose scores come in several tensors may list them here, each with its tokens, in place of joining them.
    parts: list[tuple[slice, Tensor]] | None = None

    def piece(self, tokens: slice, batch: Batch) -> "ScoresArgs":
        candidates = None if self.candidates is None else dense(self.candidates[tokens])
        q, weights = dense(self.q[tokens]), dense(self.weights[tokens])
        return ScoresArgs(self.index, q, weights, batch, None, candidates, self.least_keys)

    def check_values(self, problem: Problem) -> None:
        values.check_batch(problem, self.batch, len(self.index))


# Gives fp32 [T, width], in `out` or in a tensor of the kernel's own.
Scores = Callable[[ScoresArgs], Tensor]


def width_of(problem: Problem, batch: Batch) -> int:
    return batch.block_table.shape[1] * problem.index_layout.page_size


def results(problem: Problem, batch: Batch) -> list[Result]:
    return [((batch.num_tokens, width_of(problem, batch)), torch.float32)]


def expect_selecting(problem: Problem, batch: Batch, device: torch.device) -> int:
    if not problem.spec.index_heads:
        raise InputError("this layer has no indexer (index_heads is 0); plan.recent gives its slots")
    return expect_batch(problem, batch, device)


def completed(kernel: Scores, features: Collection[str], problem: Problem) -> Scores:
    """`kernel`, behind whatever it takes to do without the shortcuts that it lacks."""
    if "device_map" in features:
        return kernel

    def run(args: ScoresArgs) -> Tensor:
        if args.batch.next_n or args.batch.host_map is not None:
            return kernel(args)
        return kernel(replace(args, batch=args.batch.one_for_each_token()))

    return run


def arguments(
    problem: Problem, device: torch.device, cache: Cache, q: Tensor, weights: Tensor, batch: Batch, out: Tensor | None
) -> ScoresArgs:
    spec, tokens = problem.spec, expect_selecting(problem, batch, device)
    expect("index_q", q, (tokens, spec.index_heads, spec.index_dim), QUERY_DTYPES, device)
    expect("index_weights", weights, (tokens, spec.index_heads), WEIGHT_DTYPES, device)
    if out is not None:
        expect_out("out", out, (tokens, width_of(problem, batch)), FP32, device)
        out = None if out.shape[1] % ROW_ALIGNMENT else if_dense(out)
    if weights.dtype is not torch.float32:  # a needless .float() costs 1 us
        weights = weights.float()
    return ScoresArgs(cache.keys(problem), dense(q), dense(weights), batch, out)


def sample(draw: Draw, kernel: Scores) -> Measure:
    spec, index, (batch, seen) = draw.spec, draw.filled_index(), draw.batch()
    q = draw.exact(draw.tokens, spec.index_heads, spec.index_dim)
    weights = draw.normal(draw.tokens, spec.index_heads).float()
    width, candidates = width_of(draw.problem, batch), None
    if draw.kind == "candidates":
        blocks = spec.candidate_blocks + width // spec.candidate_block_size
        candidates = torch.stack([draw.shuffled(blocks)[: spec.candidate_blocks] - 1 for _ in seen])
        width = draw.problem.candidate_columns
    out = weights.new_zeros(draw.tokens, round_up(width, ROW_ALIGNMENT))[:, :width]
    scores = kernel(ScoresArgs(index, q, weights, batch, out, candidates))

    def measure() -> float:
        rows = [
            reference.score_row(index, pages, draw.keys_seen(n), q[t], weights[t]) for t, (pages, n) in enumerate(seen)
        ]
        if candidates is not None:
            rows = [
                reference.of_blocks(*pair, spec.candidate_block_size) for pair in zip(rows, candidates, strict=True)
            ]
        actual, expected = torch.cat([scores[t, : len(row)] for t, row in enumerate(rows)]), torch.cat(rows)
        unseen = expected.isinf()
        return reference.relative_error(actual[~unseen], expected[~unseen]) if actual[unseen].isneginf().all() else inf

    return measure


def warm_up(scratch: Scratch, batch: Batch) -> Iterator[ScoresArgs]:
    assert scratch.index is not None
    spec, tokens = scratch.problem.spec, batch.num_tokens
    weights = scratch.zeros(tokens, spec.index_heads, dtype=torch.float32)
    for dtype in QUERY_DTYPES:
        q = scratch.zeros(tokens, spec.index_heads, spec.index_dim, dtype=dtype)
        yield ScoresArgs(scratch.index, q, weights, batch)
        if spec.candidate_blocks:
            candidates = scratch.zeros(tokens, spec.candidate_blocks, dtype=torch.int32)
            yield ScoresArgs(scratch.index, q, weights, batch, candidates=candidates)
