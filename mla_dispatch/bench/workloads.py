"""Each op's inputs for one cell, the work that it must do, and the check of its answer.

Input sets are like the layers of one step: they share a batch, and each has its own cache and queries.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from mla_dispatch import reference
from mla_dispatch.bench.pools import Pools
from mla_dispatch.bench.results import Cell, Rates
from mla_dispatch.bench.timing import Call, Outputs
from mla_dispatch.formats.index import quantize_index
from mla_dispatch.inputs import cache as caches
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.ops.attend import AttendArgs
from mla_dispatch.ops.binding import Kernel
from mla_dispatch.ops.scores import ScoresArgs
from mla_dispatch.ops.top_k import TopKArgs
from mla_dispatch.ops.write import WriteArgs
from mla_dispatch.problem import Problem
from mla_dispatch.runtime.plan import Plan

MOST_SETS = 16
CYCLE_BYTES = 1 << 29  # one graph's worth of traffic


class Workload(ABC):
    tolerance: float
    sets: int
    bytes: int
    flops = 0
    warm = False  # whether its inputs are in L2 when a model calls it

    def __init__(self, cell: Cell, problem: Problem, pools: Pools) -> None:
        self.problem, self.spec, self.pools, self.device = problem, problem.spec, pools, pools.device
        self.ragged = cell.suite == "prefill"
        self.requests = cell.size("requests")
        self.new_tokens = cell.size("tokens", cell.size("next_n"))  # of each request
        self.tokens = self.requests * self.new_tokens
        self.context = cell.size("context")
        self.table_width = -(-self.context // problem.page_size)
        self.pages = max(pools.least_slots // problem.page_size, self.requests * self.table_width)
        self.sampled = sorted({0, self.tokens // 2, self.tokens - 1})

    @abstractmethod
    def through_plan(self, plan: Plan) -> Call: ...

    @abstractmethod
    def error(self, outputs: Outputs, number: int) -> float:
        """Against the float64 reference, on the sampled tokens of input set `number`."""

    def floor(self, rates: Rates) -> float:
        return 1e6 * max(self.bytes / rates.bytes, self.flops / rates.bf16_flops)

    def _count_sets(self, traffic: int) -> int:
        if self.ragged:
            return 1
        return max(2, min(MOST_SETS, CYCLE_BYTES // traffic)) if self.device.type == "cuda" else 2

    def _layers(self, pool: Callable[[Problem, int], Tensor]) -> list[Tensor]:
        """A cache for each set: views of one pool, each a page after the last."""
        pages = pool(self.problem, self.pages + MOST_SETS)
        return [pages[number : number + self.pages] for number in range(self.sets)]

    def _make_batch(self) -> Batch:
        """Scattered pages, spaced so that layers share none until the pool runs out. By then they have left L2."""
        count = self.requests * self.table_width
        spacing = min(self.sets, self.pages // count)
        shuffled = torch.randperm(self.pages // spacing, dtype=torch.int32, device=self.device)
        table = spacing * shuffled[:count].view(self.requests, -1)
        lengths = torch.full((self.requests,), self.context, dtype=torch.int32, device=self.device)
        if self.ragged:
            return Batch.ragged(table, lengths, [self.new_tokens] * self.requests)
        return Batch.decode(table, lengths, self.new_tokens)

    def _row(self, batch: Batch, token: int) -> tuple[Tensor, int]:
        """A token's pages, and how many positions it sees."""
        request, place = divmod(token, self.new_tokens)
        return batch.block_table[request], self.context - self.new_tokens + place + 1


class OpWorkload(Workload):
    """One op, which any of its rules' kernels can run."""

    route: str

    @abstractmethod
    def through_kernel(self, kernel: Kernel) -> Call: ...


class Write(OpWorkload):
    route = "write"
    tolerance = 0.04  # e4m3 itself is 0.027 from normal values

    def __init__(self, cell: Cell, problem: Problem, pools: Pools, sets: int | None = None) -> None:
        super().__init__(cell, problem, pools)
        widths = (self.spec.kv_lora_rank, self.spec.rope_dim, self.spec.index_dim)
        self.bytes = self.tokens * (2 * sum(widths) + problem.row_bytes + problem.index_layout.row_bytes)
        self.sets = sets or self._count_sets(self.bytes)
        self.values = [[pools.normal(self.tokens, width) for width in widths] for _ in range(self.sets)]
        pages = -(-self.sets * self.tokens // problem.page_size)
        self.cache = caches.allocate(problem, self.device, pages)
        shuffled = torch.randperm(pages * problem.page_size, dtype=torch.int32, device=self.device)
        self.slots = [slots.clone() for slots in shuffled.split(self.tokens)[: self.sets]]

    def through_kernel(self, kernel: Kernel) -> Call:
        kv, index = written = self._clear()

        def call(number: int) -> Outputs:
            latent, rope, key = self.values[number]
            kernel(WriteArgs(kv, index, latent, rope if self.spec.rope_dim else None, key, self.slots[number]))
            return written

        return call

    def through_plan(self, plan: Plan) -> Call:
        written = self._clear()

        def call(number: int) -> Outputs:
            latent, rope, key = self.values[number]
            plan.write(self.cache, latent, rope, key, self.slots[number])
            return written

        return call

    def error(self, outputs: Outputs, number: int) -> float:
        (kv, index), spec, page_size = outputs, self.spec, self.problem.page_size
        slots = self.slots[number][self.sampled].long()
        keys = reference.read_index(index, slots // page_size, spec.index_dim).view(len(slots), page_size, -1)
        stored = [reference.read_kv(kv, slots, spec.kv_lora_rank, spec.rope_dim)]
        stored.append(keys[range(len(slots)), slots % page_size])
        given = torch.cat(self.values[number], 1)[self.sampled]
        return reference.relative_error(torch.cat(stored, 1), given.double())

    def _clear(self) -> tuple[Tensor, Tensor]:
        assert self.cache.kv is not None
        assert self.cache.index is not None
        return self.cache.kv.zero_(), self.cache.index.zero_()


class Scores(OpWorkload):
    tolerance = 2e-3  # FP8 tensor cores accumulate in fewer bits than fp32

    def __init__(self, cell: Cell, problem: Problem, pools: Pools) -> None:
        super().__init__(cell, problem, pools)
        heads, dim = self.spec.index_heads, self.spec.index_dim
        pairs = self.tokens * (2 * self.context - self.new_tokens + 1) // 2
        keys = self.requests * self.context * problem.index_layout.row_bytes
        self.bytes = keys + self.tokens * heads * (dim + 4) + 4 * pairs
        self.flops = 2 * pairs * heads * dim
        self.sets = self._count_sets(self.bytes)
        self.index = self._layers(pools.index)
        self.batch = self._make_batch()
        self.route = "scores" if self.batch.kind == "decode" else f"scores.{self.batch.kind}"
        self.queries = [
            (pools.normal(self.tokens, heads, dim), pools.normal(self.tokens, heads, dtype=torch.float32) / heads)
            for _ in range(self.sets)
        ]
        if cell.shape.get("query") == "e4m3":
            self.queries = [self.quantized_query(number) for number in range(self.sets)]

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
        q, weights = self.queries[number]
        return reference.score_row(self.index[number], *self._row(self.batch, token), q[token], weights[token])

    def error(self, outputs: Outputs, number: int) -> float:
        rows = {token: self.expected(number, token) for token in self.sampled}
        return max(reference.relative_error(outputs[0][token, : len(row)], row) for token, row in rows.items())


class TopK(OpWorkload):
    route = "top_k"
    tolerance = 0.0
    warm = True

    def __init__(self, cell: Cell, problem: Problem, pools: Pools) -> None:
        super().__init__(cell, problem, pools)
        self.bytes = 4 * self.tokens * (self.context - self.new_tokens // 2 + self.spec.topk)
        self.sets = max(1, min(MOST_SETS, pools.l2_bytes // (4 * self.bytes)))
        self.batch = self._make_batch()
        width = self.table_width * problem.page_size
        self.scores = [pools.normal(self.tokens, width, dtype=torch.float32) for _ in range(self.sets)]

    def empty_slots(self) -> Tensor:
        return torch.full((self.tokens, self.spec.topk), -2, dtype=torch.int32, device=self.device)

    def through_kernel(self, kernel: Kernel) -> Call:
        out = self.empty_slots()

        def call(number: int) -> Outputs:
            kernel(TopKArgs(self.scores[number], self.batch, out))
            return (out,)

        return call

    def through_plan(self, plan: Plan) -> Call:
        out = self.empty_slots()
        return lambda number: (plan.top_k(self.scores[number], self.batch, out=out),)

    def error(self, outputs: Outputs, number: int) -> float:
        """The share of sampled rows that are not exact."""
        exact = 0
        for token in self.sampled:
            pages, visible = self._row(self.batch, token)
            scores = self.scores[number][token, :visible]
            exact += reference.is_exact_top_k(scores, pages, self.problem.page_size, outputs[0][token])
        return 1 - exact / len(self.sampled)


class Attend(OpWorkload):
    route = "attend"
    tolerance = 8e-3  # bf16 probabilities and output cost about 3e-3

    def __init__(self, cell: Cell, problem: Problem, pools: Pools, sets: int | None = None) -> None:
        super().__init__(cell, problem, pools)
        spec = self.spec
        if self.ragged:  # one prompt's tokens all choose among its own keys
            self.pages = self.table_width
        slots, widths = self.pages * problem.page_size, spec.head_dim + spec.kv_lora_rank
        rows = min(self.tokens * spec.topk, slots)
        self.bytes = rows * problem.row_bytes + self.tokens * (4 * spec.topk + 2 * spec.num_heads * widths)
        self.flops = 2 * self.tokens * spec.num_heads * spec.topk * widths
        self.sets = sets or self._count_sets(self.bytes)
        self.kv = self._layers(pools.kv)
        # Logits of spread 1.5, so that no one key decides the answer and a lost tile shows.
        gain = 1.5 / (spec.softmax_scale * math.sqrt(spec.head_dim))
        self.q = [pools.normal(self.tokens, spec.num_heads, spec.head_dim).mul_(gain) for _ in range(self.sets)]
        self.slots = [
            torch.randint(slots, (self.tokens, spec.topk), dtype=torch.int32, device=self.device)
            for _ in range(self.sets)
        ]

    def through_kernel(self, kernel: Kernel) -> Call:
        return lambda number: kernel(AttendArgs(self.kv[number], self.q[number], self.slots[number]))[:1]

    def through_plan(self, plan: Plan) -> Call:
        layers = [plan.wrap_cache(kv, None, scales="pow2") for kv in self.kv]
        return lambda number: (plan.attend(layers[number], self.q[number], self.slots[number]),)

    def error(self, outputs: Outputs, number: int) -> float:
        return self.error_on(self.slots[number], outputs[0], number)

    def error_on(self, slots: Tensor, out: Tensor, number: int) -> float:
        spec, rows = self.spec, self.sampled
        expected, _ = reference.attend(
            self.kv[number], self.q[number][rows], slots[rows], spec.softmax_scale, spec.kv_lora_rank
        )
        return reference.relative_error(out[rows], expected)


class Step(Workload):
    """Write, select and attend for one layer of a decode step. Its outputs are the slots and the attention."""

    tolerance = Attend.tolerance

    def __init__(self, cell: Cell, problem: Problem, pools: Pools) -> None:
        super().__init__(cell, problem, pools)
        self.scores = Scores(cell, problem, pools)
        self.sets, self.batch = self.scores.sets, self.scores.batch
        self.write = Write(cell, problem, pools, self.sets)
        self.attend = Attend(cell, problem, pools, self.sets)
        self.parts = (self.write, self.scores, self.attend)
        self.bytes, self.flops = sum(part.bytes for part in self.parts), sum(part.flops for part in self.parts)
        page, offset = divmod(self.context - 1, problem.page_size)
        self.write.slots = [self.batch.block_table[:, page] * problem.page_size + offset] * self.sets
        self.tensors = list(zip(self.attend.kv, self.scores.index, strict=True))
        self.layers = [caches.wrap(problem, self.device, kv, index, "pow2") for kv, index in self.tensors]

    def floor(self, rates: Rates) -> float:
        return sum(part.floor(rates) for part in self.parts)

    def write_with(self, plan: Plan, number: int) -> None:
        latent, rope, key = self.write.values[number]
        plan.write(self.layers[number], latent, rope, key, self.write.slots[number])

    def through_plan(self, plan: Plan) -> Call:
        def call(number: int) -> Outputs:
            self.write_with(plan, number)
            slots = plan.select(self.layers[number], *self.scores.queries[number], self.batch)
            return slots, plan.attend(self.layers[number], self.attend.q[number], slots)

        return call

    def error(self, outputs: Outputs, number: int) -> float:
        """The attention's error on the chosen slots, or the share of the best positions missed, if that is more."""
        slots, out = outputs
        if self.write.error(self.tensors[number], number) > Write.tolerance:
            return math.inf
        errors = [self.attend.error_on(slots, out, number)]
        for token in self.sampled:
            row = self.scores.expected(number, token)
            best = row.topk(min(self.spec.topk, len(row))).indices
            wanted = reference.slots_of(self.batch.block_table[token], best, self.problem.page_size)
            errors.append(1 - float(torch.isin(wanted, slots[token].long()).double().mean()))
        return max(errors)
