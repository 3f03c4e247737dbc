"""What every workload has: requests of some lengths, pages for them, and a few tokens to check."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.bench.pools import Pools
from mla_dispatch.bench.results import Cell, Rates
from mla_dispatch.bench.timing import Call, Outputs
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.ops.binding import Kernel
from mla_dispatch.problem import Problem
from mla_dispatch.runtime.plan import Plan

FEWEST_SETS, MOST_SETS = 8, 12
CYCLE_BYTES = 1 << 29  # one graph's worth of traffic
SHORT = 4096  # the requests beside a long one
MIXED_RANGE = 64  # the longest of a mixed batch over its shortest

ThroughPlan = Callable[[Plan], Call]


class Workload(ABC):
    tolerance: float
    sets: int
    bytes: int
    flops = 0

    def __init__(self, cell: Cell, problem: Problem, pools: Pools) -> None:
        self.cell, self.problem, self.spec, self.pools, self.device = cell, problem, problem.spec, pools, pools.device
        self.ragged = cell.is_prompt
        self.requests = cell.size("requests")
        self.new_tokens = cell.new_tokens
        self.tokens = self.requests * self.new_tokens
        self.lengths = lengths_of(cell)
        self.table_width = self.pages_for(cell.width)
        self.width = self.table_width * problem.page_size  # of a row of scores
        self.used_pages = sum(map(self.pages_for, self.lengths))
        self.pages = max(pools.least_slots // problem.page_size, self.used_pages)
        self.sampled = sorted({0, self.tokens // 2, self.tokens - 1})

    @abstractmethod
    def through_plan(self, plan: Plan) -> Call: ...

    @abstractmethod
    def error(self, outputs: Outputs, number: int) -> float:
        """Against the float64 reference, on the sampled tokens of input set `number`."""

    def baselines(self) -> dict[str, ThroughPlan]:
        """The same work, arranged so that it costs the least."""
        return {}

    def floor(self, rates: Rates) -> float:
        return 1e6 * max(self.bytes / rates.bytes, self.flops / rates.bf16_flops)

    def keys_in(self, length: int) -> int:
        return length // self.spec.index_ratio

    def pages_for(self, length: int) -> int:
        return max(1, ceil_div(self.keys_in(length), self.problem.page_size))

    @cached_property
    def batch(self) -> Batch:
        """Scattered pages, spaced so that layers share none until the pool runs out. By then they have left L2."""
        spacing = min(self.sets, self.pages // self.used_pages)
        shuffled = torch.randperm(self.pages // spacing, dtype=torch.int32, device=self.device)
        counts = self.integers([self.pages_for(length) for length in self.lengths])
        used = torch.arange(self.table_width, device=self.device) < counts[:, None]
        table = torch.zeros_like(used, dtype=torch.int32).masked_scatter_(used, spacing * shuffled)
        return self.batch_of(table, self.integers(self.lengths))

    @cached_property
    def visible(self) -> Tensor:
        """int32 [T]: how many keys each token sees."""
        return self.integers([self._seen(token) for token in range(self.tokens)])

    def batch_of(self, table: Tensor, lengths: Tensor) -> Batch:
        if self.ragged:
            return Batch.ragged(table, lengths, [self.new_tokens] * len(lengths))
        return Batch.decode(table, lengths, self.new_tokens)

    def integers(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def empty_slots(self) -> Tensor:
        return torch.full((self.tokens, self.spec.topk), -2, dtype=torch.int32, device=self.device)

    def _count_sets(self, traffic: int) -> int:
        if self.ragged:
            return 1
        return 2 if self.pools.small else max(FEWEST_SETS, min(MOST_SETS, CYCLE_BYTES // traffic))

    def _layers(self, pool: Callable[[Problem, int], Tensor]) -> list[Tensor]:
        """A cache for each set: views of one pool, each a page after the last."""
        pages = pool(self.problem, self.pages + MOST_SETS)
        return [pages[number : number + self.pages] for number in range(self.sets)]

    def _row(self, token: int) -> tuple[Tensor, int]:
        """A token's pages, and how many keys it sees."""
        return self.batch.block_table[token // self.new_tokens], self._seen(token)

    def _seen(self, token: int) -> int:
        request, place = divmod(token, self.new_tokens)
        return self.keys_in(self.lengths[request] - self.new_tokens + place + 1)

    def _pairs(self) -> int:
        """Of a token and a key that it sees."""
        return sum(map(self._seen, range(self.tokens)))


class OpWorkload(Workload):
    """One op, which any of its rules' kernels can run."""

    route: str

    @abstractmethod
    def through_kernel(self, kernel: Kernel) -> Call: ...


def lengths_of(cell: Cell) -> list[int]:
    """The first request has the whole context."""
    context, requests, kind = cell.size("context"), cell.size("requests"), cell.shape.get("lengths")
    if kind == "one-long":
        return [context] + [min(context, max(SHORT, cell.new_tokens))] * (requests - 1)
    if kind == "mixed":  # evenly spread in the logarithm, in no order
        ranks = torch.randperm(requests - 1, generator=torch.Generator().manual_seed(0)).tolist()
        shorter = [context / MIXED_RANGE ** ((rank + 1) / (requests - 1)) for rank in ranks]
        return [context] + [max(cell.new_tokens, round(length)) for length in shorter]
    return [context] * requests
