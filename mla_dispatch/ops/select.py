"""`select`: `scores`, then `top_k`, on as many tokens at a time as the plan's buffer holds."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mla_dispatch.arithmetic import round_up
from mla_dispatch.errors import InputError
from mla_dispatch.inputs.arguments import expect
from mla_dispatch.ops.picker import Picker, Picks
from mla_dispatch.ops.scores import ROW_ALIGNMENT, Scores, ScoresArgs, width_of
from mla_dispatch.ops.tensors import INT32, Result, deliver, dense, is_dense, target
from mla_dispatch.ops.workspace import Workspace
from mla_dispatch.problem import Problem


@dataclass(slots=True)
class SelectArgs:
    scoring: ScoresArgs
    picks: Picks

    def check_values(self, problem: Problem) -> None:
        self.scoring.check_values(problem)


def results(problem: Problem, tokens: int, positions: bool, candidates: bool) -> list[Result]:
    widths = [problem.spec.slot_width] * (1 + bool(positions)) + [problem.spec.candidate_blocks] * bool(candidates)
    return [((tokens, width), torch.int32) for width in widths]


def arguments(
    problem: Problem,
    device: torch.device,
    scoring: ScoresArgs,
    candidates: Tensor | None,
    return_positions: bool,
    return_candidates: bool,
    outs: Sequence[Tensor | None],
) -> SelectArgs:
    """`outs` has an entry for each result."""
    tokens, width, blocks = scoring.batch.num_tokens, problem.spec.slot_width, problem.spec.candidate_blocks
    if (return_candidates or candidates is not None) and not blocks:
        raise InputError("this plan has no candidates; give its ModelSpec candidate_blocks and candidate_block_size")
    if candidates is not None:
        if return_candidates:
            raise InputError("a layer either takes candidates or returns them; pass on the ones that it was given")
        scoring.candidates = dense(expect("candidates", candidates, (tokens, blocks), INT32, device))
    picks = Picks(target(outs[0], (tokens, width), device))
    if return_positions:
        picks.positions = target(outs[1], (tokens, width), device)
    if return_candidates:
        picks.blocks = target(outs[-1], (tokens, blocks), device)
    if len(outs) > 1 and tokens:
        starts = [tensor.data_ptr() for tensor in picks.tensors() if tensor is not None]
        if len(set(starts)) < len(starts):
            raise InputError("out names one tensor for two results; give each its own")
    return SelectArgs(scoring, picks)


class Selector:
    """`shortcuts` says, for each kind of batch, which features its scores kernel or its top-k has."""

    def __init__(
        self,
        problem: Problem,
        workspace: Workspace,
        score_bytes: int,
        scores: Scores,
        pick: Picker,
        shortcuts: Mapping[str, Collection[str]],
    ) -> None:
        self._shortcuts = shortcuts
        self._problem, self._workspace, self._scores, self._pick = problem, workspace, scores, pick
        widest = max(problem.max_pages * problem.index_layout.page_size, problem.candidate_columns)
        row = round_up(widest, ROW_ALIGNMENT)
        rows = max(1, min(problem.max_tokens, score_bytes // (4 * row)))
        with torch.inference_mode(False):
            self._buffer = workspace.hold("scores", 4 * rows * row).view(torch.float32)
        self._view = self._buffer

    def rows_per_piece(self, width: int) -> int:
        return min(self._buffer.shape[0] // round_up(width, ROW_ALIGNMENT), self._problem.max_tokens)

    def __call__(self, args: SelectArgs) -> None:
        scoring, picks, batch = args.scoring, args.picks, args.scoring.batch
        width = width_of(self._problem, batch)
        if not batch.num_tokens or not width:
            picks.clear()
            return
        if scoring.candidates is not None:
            width = self._problem.candidate_columns
        rows = self.rows_per_piece(width)
        plain = scoring.candidates is None and picks.blocks is None and picks.keys is None
        shortcuts = self._shortcuts[batch.kind] if plain else ()
        if "short_rows" in shortcuts:
            scoring.least_keys = self._problem.picking.count + 1
        with self._workspace:
            if batch.num_tokens <= rows:
                self._select(scoring, width, picks)
                return
            if "selects" in shortcuts and scoring.least_keys and picks.slots is not None:
                self._scores(replace(scoring, out=self._buffer, slots=picks.slots, positions=picks.positions))
                return
            for tokens, piece in batch.chunks(rows):
                with _rows_of(picks, tokens) as some:
                    self._select(scoring.piece(tokens, piece), width, some)

    def _select(self, scoring: ScoresArgs, width: int, picks: Picks) -> None:
        shape = scoring.batch.num_tokens, width
        if self._view.shape != shape:  # every layer of a step wants the same view
            self._view = self._buffer.as_strided(shape, (round_up(width, ROW_ALIGNMENT), 1))
        scoring.out = self._view
        if scoring.candidates is not None:
            self._pick.among(scoring.candidates, self._scores(scoring), scoring.batch, picks)
            return
        scoring.parts = []
        scores = self._scores(scoring)
        if not scoring.parts:
            self._pick(scores, scoring.batch, picks)
        for tokens, part in scoring.parts:
            with _rows_of(picks, tokens) as some:
                self._pick(part, scoring.batch.piece(tokens), some)


@contextmanager
def _rows_of(picks: Picks, tokens: slice) -> Iterator[Picks]:
    wanted = [None if whole is None else whole[tokens] for whole in picks.tensors()]
    made = [part if part is None or is_dense(part) else torch.empty_like(part) for part in wanted]
    yield Picks(*made)
    for part, place in zip(made, wanted, strict=True):
        if part is not None:
            deliver(part, place)
