"""Storing new tokens."""

import torch
from torch import Tensor

from mla_dispatch import reference
from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.bench.pools import Pools
from mla_dispatch.bench.results import Cell
from mla_dispatch.bench.timing import Call, Outputs
from mla_dispatch.bench.workloads.base import OpWorkload
from mla_dispatch.inputs import cache as caches
from mla_dispatch.ops.binding import Kernel
from mla_dispatch.ops.write import WriteArgs
from mla_dispatch.problem import Problem
from mla_dispatch.runtime.plan import Plan


class Write(OpWorkload):
    route = "write"
    tolerance = 0.04  # e4m3 itself is 0.027 from normal values

    def __init__(self, cell: Cell, problem: Problem, pools: Pools) -> None:
        super().__init__(cell, problem, pools)
        widths = (self.spec.kv_lora_rank, self.spec.rope_dim, self.spec.index_dim)
        self.bytes = self.tokens * (2 * sum(widths) + problem.row_bytes + problem.index_layout.row_bytes)
        self.sets = self._count_sets(self.bytes)
        self.values = [[pools.normal(self.tokens, width) for width in widths] for _ in range(self.sets)]
        pages = ceil_div(self.sets * self.tokens, problem.page_size)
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
