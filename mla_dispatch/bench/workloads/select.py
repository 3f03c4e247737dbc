"""The indexer's workloads: scores, top-k, and the two together."""

import torch
from torch import Tensor

from mla_dispatch import reference
from mla_dispatch.bench.pools import Pools
from mla_dispatch.bench.results import Cell, Rates
from mla_dispatch.bench.timing import Call, Outputs
from mla_dispatch.bench.workloads.base import OpWorkload, ThroughPlan, Workload
from mla_dispatch.formats.index import quantize_index
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.ops.binding import Kernel
from mla_dispatch.ops.scores import ScoresArgs
from mla_dispatch.ops.top_k import TopKArgs
from mla_dispatch.problem import Problem
from mla_dispatch.runtime.plan import Plan

OFFSET = 12.0  # scores this far from zero share their exponent, which a radix select finds hardest
MOST_SCORE_BYTES = 1 << 31


class Scores(OpWorkload):
    tolerance = 2e-3  # FP8 tensor cores accumulate in fewer bits than fp32

    def __init__(self, cell: Cell, problem: Problem, pools: Pools) -> None:
        super().__init__(cell, problem, pools)
        heads, dim = self.spec.index_heads, self.spec.index_dim
        keys = sum(map(self.keys_in, self.lengths)) * problem.index_layout.row_bytes
        self.bytes = keys + self.tokens * heads * (dim + 4) + 4 * self._pairs()
        self.flops = 2 * self._pairs() * heads * dim
        self.sets = self._count_sets(self.bytes)
        self.index = self._layers(pools.index)
        self.route = "scores" if self.batch.kind == "decode" else f"scores.{self.batch.kind}"
        self.queries = [
            (pools.normal(self.tokens, heads, dim), pools.normal(self.tokens, heads, dtype=torch.float32) / heads)
            for _ in range(self.sets)
        ]
        if cell.shape.get("query") == "e4m3":
            self.queries = [self.quantized_query(number) for number in range(self.sets)]
        self._expected: dict[tuple[int, int], Tensor] = {}

    def quantized_query(self, number: int) -> tuple[Tensor, Tensor]:
        q, weights = self.queries[number]
        if q.dtype == torch.float8_e4m3fn:
            return q, weights
        values, scales = quantize_index(q)
        return values, weights * scales

    def floor(self, rates: Rates) -> float:
        return 1e6 * max(self.bytes / rates.bytes, self.flops / rates.fp8_flops)

    def through_kernel(self, kernel: Kernel) -> Call:
        return lambda number: (kernel(ScoresArgs(self.index[number], *self.queries[number], self.batch)),)

    def through_plan(self, plan: Plan) -> Call:
        layers = [plan.wrap_cache(None, index, scales="pow2") for index in self.index]
        return lambda number: (plan.scores(layers[number], *self.queries[number], self.batch),)

    def expected(self, number: int, token: int) -> Tensor:
        if (number, token) not in self._expected:
            q, weights = self.queries[number]
            row = reference.score_row(self.index[number], *self._row(token), q[token], weights[token])
            self._expected[number, token] = row
        return self._expected[number, token]

    def error(self, outputs: Outputs, number: int) -> float:
        rows = {token: self.expected(number, token) for token in self.sampled}
        return max(reference.relative_error(outputs[0][token, : len(row)], row) for token, row in rows.items())


class TopK(OpWorkload):
    route = "top_k"
    tolerance = 0.0

    def __init__(self, cell: Cell, problem: Problem, pools: Pools) -> None:
        super().__init__(cell, problem, pools)
        self.bytes = 4 * (self._pairs() + self.tokens * self.spec.topk)
        self.sets = max(1, min(self._count_sets(self.bytes), MOST_SCORE_BYTES // (4 * self.tokens * self.width)))
        mean = OFFSET if cell.shape.get("scores") == "offset" else 0.0
        self.scores = [pools.normal(self.tokens, self.width, dtype=torch.float32).add_(mean) for _ in range(self.sets)]

    def through_kernel(self, kernel: Kernel) -> Call:
        out = self.empty_slots()

        def call(number: int) -> Outputs:
            kernel(TopKArgs(self.scores[number], self.batch, out))
            return (out,)

        return call

    def through_plan(self, plan: Plan) -> Call:
        out = self.empty_slots()
        return lambda number: (plan.top_k(self.scores[number], self.batch, out=out),)

    def baselines(self) -> dict[str, ThroughPlan]:
        return {"apart": self._apart} if self.cell.shape.get("lengths") == "one-long" and self.requests > 1 else {}

    def error(self, outputs: Outputs, number: int) -> float:
        """The share of sampled rows that are not exact."""
        exact = 0
        for token in self.sampled:
            pages, visible = self._row(token)
            scores = self.scores[number][token, :visible]
            exact += reference.is_exact_top_k(scores, pages, self.problem.page_size, outputs[0][token])
        return 1 - exact / len(self.sampled)

    def _apart(self, plan: Plan) -> Call:
        """The long request, then the short ones, each with a table and scores no wider than it needs."""
        out, parts = self.empty_slots(), []
        for first, end in ((0, 1), (1, self.requests)):
            pages, tokens = self.pages_for(self.lengths[first]), slice(first * self.new_tokens, end * self.new_tokens)
            table, lengths = self.batch.block_table[first:end, :pages], self.batch.seq_lens[first:end]
            scores = [whole[tokens, : pages * self.problem.page_size].contiguous() for whole in self.scores]
            parts.append((scores, self.batch_of(table.contiguous(), lengths), out[tokens]))

        def call(number: int) -> Outputs:
            for scores, batch, target in parts:
                plan.top_k(scores[number], batch, out=target)
            return (out,)

        return call


class Select(Workload):
    tolerance = 8e-3  # scores that are within their own tolerance can swap the last few picks

    def __init__(self, cell: Cell, problem: Problem, pools: Pools) -> None:
        super().__init__(cell, problem, pools)
        self.scores = Scores(cell, problem, pools)
        self.sets, self.batch, self.flops = self.scores.sets, self.scores.batch, self.scores.flops
        self.bytes = self.scores.bytes

    def floor(self, rates: Rates) -> float:
        return self.scores.floor(rates)

    def through_plan(self, plan: Plan) -> Call:
        return self._on(self.batch, plan)

    def baselines(self) -> dict[str, ThroughPlan]:
        def narrow(plan: Plan) -> Call:
            table = self.batch.block_table[:, : self.pages_for(max(self.lengths))].contiguous()
            return self._on(self.batch_of(table, self.batch.seq_lens), plan)

        return {"narrow-table": narrow} if self.cell.suite == "lengths" else {}

    def error(self, outputs: Outputs, number: int) -> float:
        """The largest share of a token's best positions that was missed. Positions that tie stand for each other."""
        missed = []
        for token in self.sampled:
            row = self.scores.expected(number, token)
            best, positions = row.topk(min(self.spec.topk, len(row))).values, torch.arange(len(row), device=self.device)
            slots = reference.slots_of(self._row(token)[0], positions, self.problem.page_size)
            picked, least = row[torch.isin(slots, outputs[0][token].long())], best[-1:]
            found = (picked > least).sum() + torch.minimum((picked == least).sum(), (best == least).sum())
            missed.append((len(best) - int(found)) / max(1, len(best)))
        return max(missed)

    def _on(self, batch: Batch, plan: Plan) -> Call:
        layers = [plan.wrap_cache(None, index, scales="pow2") for index in self.scores.index]
        return lambda number: (plan.select(layers[number], *self.scores.queries[number], batch),)
