"""`select`: `scores`, then `top_k`, on as many tokens at a time as the plan's buffer holds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mla_dispatch.arithmetic import round_up
from mla_dispatch.ops.scores import ROW_ALIGNMENT, Scores, ScoresArgs, width_of
from mla_dispatch.ops.tensors import deliver, dense, is_dense
from mla_dispatch.ops.top_k import TopK, TopKArgs
from mla_dispatch.ops.workspace import Workspace
from mla_dispatch.problem import Problem


@dataclass(slots=True)
class SelectArgs:
    scoring: ScoresArgs
    out: Tensor

    def check_values(self, problem: Problem) -> None:
        self.scoring.check_values(problem)


class Selector:
    def __init__(self, problem: Problem, workspace: Workspace, score_bytes: int, scores: Scores, top_k: TopK) -> None:
        self._problem, self._workspace, self._scores, self._top_k = problem, workspace, scores, top_k
        row = round_up(problem.max_pages * problem.page_size, ROW_ALIGNMENT)
        rows = max(1, min(problem.max_tokens, score_bytes // (4 * row)))
        with torch.inference_mode(False):
            self._buffer = workspace.hold("scores", 4 * rows * row).view(torch.float32)
        self._view = self._buffer

    def rows_per_piece(self, width: int) -> int:
        return min(self._buffer.shape[0] // round_up(width, ROW_ALIGNMENT), self._problem.max_tokens)

    def __call__(self, args: SelectArgs) -> None:
        scoring, batch, out = args.scoring, args.scoring.batch, args.out
        width = width_of(self._problem, batch)
        if not batch.num_tokens or not width:
            out.fill_(-1)
            return
        rows = self.rows_per_piece(width)
        with self._workspace:
            if batch.num_tokens <= rows:
                self._select(scoring, width, out)
                return
            for tokens, piece in batch.chunks(rows):
                wanted = out[tokens]
                target = wanted if is_dense(wanted) else torch.empty_like(wanted)
                q, weights = dense(scoring.q[tokens]), dense(scoring.weights[tokens])
                self._select(ScoresArgs(scoring.index, q, weights, piece), width, target)
                deliver(target, wanted)

    def _select(self, scoring: ScoresArgs, width: int, out: Tensor) -> None:
        shape = scoring.batch.num_tokens, width
        if self._view.shape != shape:  # every layer of a step wants the same view
            self._view = self._buffer.as_strided(shape, (round_up(width, ROW_ALIGNMENT), 1))
        scoring.out = self._view
        self._top_k(TopKArgs(self._scores(scoring), scoring.batch, out))
