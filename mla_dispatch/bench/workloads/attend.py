"""Attention's workloads: the op alone, and after a selection."""

import math
from typing import Any

import torch
from torch import Tensor

from mla_dispatch import reference
from mla_dispatch.bench.pools import Pools
from mla_dispatch.bench.results import Cell, Rates
from mla_dispatch.bench.timing import Call, Outputs
from mla_dispatch.bench.workloads.base import OpWorkload, Workload
from mla_dispatch.bench.workloads.select import Select
from mla_dispatch.ops.attend import AttendArgs
from mla_dispatch.ops.binding import Kernel
from mla_dispatch.problem import Problem
from mla_dispatch.runtime.plan import Plan

SINK = 6.0  # near the LSE of the keys, so that a lost sink shows
SCRAMBLE = 2654435761  # a multiplicative hash, which stands for the position of a slot


class Attend(OpWorkload):
    route = "attend"
    tolerance = 8e-3  # bf16 probabilities and output cost about 3e-3

    def __init__(self, cell: Cell, problem: Problem, pools: Pools, sets: int | None = None) -> None:
        super().__init__(cell, problem, pools)
        spec = self.spec
        if self.ragged:  # one prompt's tokens all choose among its own keys
            self.pages = self.used_pages
        self.shared = spec.topk * cell.size("shared", 0) // 100  # picks that all of a request's tokens have
        distinct = self.requests * self.shared + self.tokens * (spec.topk - self.shared)
        rows, widths = (
            min(distinct, self.pages * problem.page_size) + self.tokens * spec.window,
            spec.head_dim + spec.value_dim,
        )
        self.bytes = rows * problem.row_bytes + self.tokens * (4 * spec.topk + 2 * spec.num_heads * widths)
        self.sets = sets or self._count_sets(self.bytes)
        self.kv = self._layers(pools.kv)
        # Logits of spread 1.5, so that no one key decides the answer and a lost tile shows.
        gain = 1.5 / (spec.softmax_scale * math.sqrt(spec.head_dim))
        self.q = [pools.normal(self.tokens, spec.num_heads, spec.head_dim).mul_(gain) for _ in range(self.sets)]
        self.slots = [self._prompt_picks() if self.ragged else self._decode_picks() for _ in range(self.sets)]
        self.flops = 2 * (int((self.slots[0] >= 0).sum()) + self.tokens * spec.window) * spec.num_heads * widths
        self.sink = pools.normal(spec.num_heads, dtype=torch.float32) + SINK if spec.sinks else None
        self.windows = [self._window() if spec.window else None for _ in range(self.sets)]

    def through_kernel(self, kernel: Kernel) -> Call:
        def call(number: int) -> Outputs:
            args = AttendArgs(self.kv[number], self.q[number], self.slots[number], sink=self.sink)
            args.window_kv, args.window_slots = self.windows[number] or (None, None)
            return kernel(args)[:1]

        return call

    def through_plan(self, plan: Plan) -> Call:
        layers = [plan.wrap_cache(kv, None, scales="pow2") for kv in self.kv]
        extras = self.extras(plan)
        return lambda number: (plan.attend(layers[number], self.q[number], self.slots[number], **extras[number]),)

    def extras(self, plan: Plan) -> list[dict[str, Any]]:
        """For each set, the sink and the window as `plan.attend` takes them."""
        if not self.spec.window:
            return [{}] * self.sets
        windows = filter(None, self.windows)
        return [{"sink": self.sink, "window": (plan.wrap_cache(pool, None), slots)} for pool, slots in windows]

    def error(self, outputs: Outputs, number: int) -> float:
        return self.error_on(self.slots[number], outputs[0], number)

    def error_on(self, slots: Tensor, out: Tensor, number: int) -> float:
        spec, rows = self.spec, self.sampled
        given = self.kv[number], self.q[number][rows], slots[rows], spec.softmax_scale, spec.kv_lora_rank
        window = self.windows[number]
        sampled = window and (window[0], window[1][rows])
        expected, _ = reference.attend(*given, value_dim=spec.value_dim, sink=self.sink, window=sampled)
        return reference.relative_error(out[rows], expected)

    def _window(self) -> tuple[Tensor, Tensor]:
        """A pool, and a run of its slots for each token."""
        pool, width = self.pools.window(self.problem), self.spec.window
        firsts = torch.randint(pool.shape[:2].numel() - width, (self.tokens, 1), device=self.device)
        return pool, (firsts + torch.arange(width, device=self.device)).int()

    def _decode_picks(self) -> Tensor:
        """Anywhere in the pool. A top-k leaves its picks roughly in order, so shared ones keep theirs."""
        shape = self.requests, self.new_tokens, self.spec.topk
        picks = torch.randint(self.pages * self.problem.page_size, shape, device=self.device)
        picks[:, 1:, : self.shared] = picks[:, :1, : self.shared]
        return picks.gather(2, (picks * SCRAMBLE % (1 << 32)).argsort(2)).flatten(0, 1).int()

    def _prompt_picks(self) -> Tensor:
        """Distinct keys that each token sees, one from each equal share of them, in no order and then -1."""
        topk, seen = self.spec.topk, self.visible[:, None].long()
        edges = torch.arange(topk + 1, device=self.device) * seen.clamp(min=topk) // topk
        noise = torch.randint(1 << 30, (2, self.tokens, topk), device=self.device)
        picks = edges[:, :-1] + noise[0] % edges.diff()
        unseen = picks >= seen
        return picks.masked_fill(unseen, -1).gather(1, noise[1].masked_fill(unseen, 1 << 30).argsort(1)).int()


class Step(Workload):
    """Select and attend for one layer of a decode step. Its outputs are the slots and the attention."""

    tolerance = Attend.tolerance

    def __init__(self, cell: Cell, problem: Problem, pools: Pools) -> None:
        super().__init__(cell, problem, pools)
        self.select = Select(cell, problem, pools)
        self.scores, self.sets, self.batch = self.select.scores, self.select.sets, self.select.batch
        self.attend = Attend(cell, problem, pools, self.sets)
        self.bytes, self.flops = self.select.bytes + self.attend.bytes, self.select.flops + self.attend.flops

    def floor(self, rates: Rates) -> float:
        return self.select.floor(rates) + self.attend.floor(rates)

    def through_plan(self, plan: Plan) -> Call:
        tensors, extras = zip(self.attend.kv, self.scores.index, strict=True), self.attend.extras(plan)
        layers = [plan.wrap_cache(kv, index, scales="pow2") for kv, index in tensors]

        def call(number: int) -> Outputs:
            slots = plan.select(layers[number], *self.scores.queries[number], self.batch)
            return slots, plan.attend(layers[number], self.attend.q[number], slots, **extras[number])

        return call

    def error(self, outputs: Outputs, number: int) -> float:
        """The attention's error on the chosen slots, or the selection's, if that is more."""
        slots, out = outputs
        return max(self.attend.error_on(slots, out, number), self.select.error(outputs, number))
