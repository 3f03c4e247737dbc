"""Holds the demo's results to the float64 reference, a token at a time."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mla_dispatch import reference
from mla_dispatch.inputs.cache import Cache
from mla_dispatch.runtime.plan import Plan
from mla_dispatch.spec import picking_of


class Inputs(NamedTuple):
    """What a model computes for a step's new tokens. A row or key that stands for a group counts at its last token."""

    row: Tensor
    window_row: Tensor
    index_key: Tensor
    index_q: Tensor
    index_weights: Tensor
    q: Tensor


class Results(NamedTuple):
    picks: Tensor
    candidates: Tensor | None
    out: Tensor


class Pool(NamedTuple):
    cache: Cache
    table: Tensor
    ratio: int  # tokens for each row


@dataclass
class Errors:
    """The worst seen so far."""

    write: float = 0.0  # relative error of the cached rows, which is their quantization
    select: float = 0.0  # share of the reference's picks that were missed
    attend: float = 0.0  # relative error, on the dequantized cache
    tokens: int = 0


class Check:
    def __init__(self, plan: Plan, pool: Pool, window: Pool | None, sink: Tensor | None) -> None:
        self._plan = plan
        self._pool = pool
        self._window = window
        self._sink = sink
        self.errors = Errors()

    def compare(self, inputs: Inputs, results: Results, token: int, request: int, seen: int) -> None:
        """`token` belongs to `request`, and sees `seen` of its tokens."""
        spec, errors, pool = self._plan.spec, self.errors, self._pool
        picks, window = self._latest(pool, request, seen, spec.topk or spec.window), None
        if seen % pool.ratio == 0:
            self._compare_row(pool, picks[-1:], inputs.row[token])
        if self._window:
            near = self._latest(self._window, request, seen, spec.window)
            self._compare_row(self._window, near[-1:], inputs.window_row[token])
            window = self._window.cache.part("kv"), near[None]
        if spec.index_heads:
            picks = results.picks[token]
            blocks = None if results.candidates is None else results.candidates[token]
            good, count = self._best(inputs.index_q[token], inputs.index_weights[token], blocks, request, seen)
            wanted = max(count, int((picks >= 0).sum()))
            errors.select = max(errors.select, (wanted - int(torch.isin(good, picks.long()).sum())) / max(wanted, 1))

        arguments = pool.cache.part("kv"), inputs.q[token][None], picks[None], spec.softmax_scale, spec.kv_lora_rank
        expected, _ = reference.attend(*arguments, value_dim=spec.value_dim, sink=self._sink, window=window)
        errors.attend = max(errors.attend, reference.relative_error(results.out[token], expected[0]))
        errors.tokens += 1

    def _latest(self, pool: Pool, request: int, seen: int, most: int) -> Tensor:
        rows = torch.arange(max(0, seen // pool.ratio - most), seen // pool.ratio, device=self._plan.device)
        return reference.slots_of(pool.table[request], rows, self._plan.page_size)

    def _compare_row(self, pool: Pool, slot: Tensor, written: Tensor) -> None:
        spec = self._plan.spec
        row = reference.read_kv(pool.cache.part("kv"), slot, spec.kv_lora_rank, spec.rope_dim)[0]
        self.errors.write = max(self.errors.write, reference.relative_error(row, written.double()))

    def _best(self, q: Tensor, weights: Tensor, blocks: Tensor | None, request: int, seen: int) -> tuple[Tensor, int]:
        """The slots that are right to pick, ties included, and how many of them a row holds."""
        spec, pages, picking = self._plan.spec, self._pool.table[request], picking_of(self._plan.spec)
        keys = torch.arange((seen - picking.visibility.lag) // spec.index_ratio, device=q.device)
        rows = torch.arange(seen // self._pool.ratio, device=q.device)
        good, tail = keys, rows[len(keys) * picking.group :]
        if len(keys):
            scores = reference.score_row(self._pool.cache.part("index"), pages, len(keys), q, weights)
            scores[(keys < picking.first) | (keys >= len(keys) - picking.last)] = torch.inf
            if blocks is not None:
                keys = keys[torch.isin(keys // spec.candidate_block_size, blocks)]
            good = keys[scores[keys] >= scores[keys].topk(min(picking.count, len(keys))).values[-1]]
        picked = torch.cat([rows[torch.isin(rows // picking.group, good)], tail])
        count = min(picking.count, len(keys)) * picking.group + len(tail)
        return reference.slots_of(pages, picked, self._plan.page_size), count
