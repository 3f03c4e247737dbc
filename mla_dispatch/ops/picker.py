"""From scores to all that a caller may want of them: slots, positions, candidate blocks, or keys for other ranks."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.ops.glue import NO_KEY, Glue
from mla_dispatch.ops.top_k import TopK, TopKArgs
from mla_dispatch.picking import EVERY_TOKEN, Picking, Visibility
from mla_dispatch.problem import Problem


@dataclass(slots=True)
class Picks:
    """Where the results go, each dense with a row for every token. None for one that is not wanted."""

    slots: Tensor | None
    positions: Tensor | None = None
    blocks: Tensor | None = None
    keys: Tensor | None = None  # of `Glue.rank_keys`, in place of the others

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.slots, self.positions, self.blocks, self.keys

    def clear(self) -> None:
        for tensor in self.tensors():
            if tensor is not None:
                tensor.fill_(NO_KEY if tensor is self.keys else -1)


class Picker:
    """Under a table that lists the pages in order, slots are positions. So any top-k kernel serves for all of it."""

    def __init__(
        self, problem: Problem, device: torch.device, glue: Glue, bind: Callable[[Problem], TopK], gives_positions: bool
    ) -> None:
        spec, columns = problem.spec, problem.candidate_columns
        self._problem, self._glue, self._top_k, self._gives_positions = problem, glue, bind(problem), gives_positions
        pages = max(problem.max_pages, ceil_div(columns, problem.page_size))
        with torch.inference_mode(False):
            self._in_order = torch.arange(pages, dtype=torch.int32, device=device)
            if columns:
                self._all_columns = torch.full((1,), columns, dtype=torch.int32, device=device)
        if columns:
            tokens = spec.index_ratio * spec.candidate_block_size
            begun = Visibility.every(tokens, lag=spec.index_ratio - tokens)  # a block counts from its first entry on
            blocks = Picking(spec.candidate_blocks, spec.candidate_blocks, begun, last=1)
            self._top_blocks = bind(replace(problem, other_picking=blocks))
            context = max(problem.max_context, columns)
            self._top_columns = bind(replace(problem, other_picking=Picking(spec.topk, spec.topk), max_context=context))

    def __call__(self, scores: Tensor, batch: Batch, picks: Picks) -> None:
        problem, slots, positions = self._problem, picks.slots, picks.positions
        if picks.keys is not None:
            rows = torch.empty_like(picks.keys, dtype=torch.int32)
            self._top_k(TopKArgs(scores, self._numbering(batch), rows))
            self._glue.rank_keys(scores, rows, problem.storage, picks.keys)
        elif slots is not None and (positions is None or self._gives_positions):
            self._top_k(TopKArgs(scores, batch, slots, positions))
        elif positions is not None:
            self._top_k(TopKArgs(scores, self._numbering(batch), positions))
            if slots is not None:
                self._glue.slots_at(positions, batch, problem.tokens_per_row, EVERY_TOKEN, problem.page_size, slots)
        if picks.blocks is not None:
            maxima = self._glue.block_maxima(scores, batch, problem.visibility, problem.spec.candidate_block_size)
            self._top_blocks(TopKArgs(maxima, self._numbering(batch), picks.blocks))

    def among(self, candidates: Tensor, scores: Tensor, batch: Batch, picks: Picks) -> None:
        """`scores` has a column for each entry of each candidate block."""
        problem, tokens = self._problem, batch.num_tokens
        columns = candidates.new_empty(tokens, problem.spec.topk)
        whole_rows = Batch.decode(self._in_order.expand(tokens, -1), self._all_columns.expand(tokens))
        self._top_columns(TopKArgs(scores, whole_rows, columns))
        slots = columns if picks.slots is None else picks.slots
        self._glue.candidate_slots(columns, candidates, batch, problem, slots, picks.positions)

    def _numbering(self, batch: Batch) -> Batch:
        requests, pages = batch.block_table.shape
        return batch.changed(block_table=self._in_order[:pages].expand(requests, pages))
