"""The host tier's workload: one request's pages of every layer, to or from pinned memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from mla_dispatch.arithmetic import round_up
from mla_dispatch.bench.pools import Pools
from mla_dispatch.bench.results import Cell
from mla_dispatch.bench.timing import Call, Outputs
from mla_dispatch.bench.workloads.base import ThroughPlan, Workload
from mla_dispatch.offload.host_cache import HostCache
from mla_dispatch.problem import Problem
from mla_dispatch.runtime.plan import Plan

CHUNK_TOKENS = 256


class HostTransfer(Workload):
    """A call returns no outputs: the check restores the pages and compares every byte."""

    tolerance = 0.0
    sets = 1

    def __init__(self, cell: Cell, problem: Problem, pools: Pools) -> None:
        super().__init__(cell, problem, pools)
        self.storing, layers = cell.op == "store", cell.size("layers")
        self.context = round_up(cell.size("context"), CHUNK_TOKENS)
        pages = self.context // problem.page_size
        self.page_numbers = torch.randperm(pages).tolist()
        sources = pools.kv(problem, layers * pages), pools.index(problem, layers * pages)
        self.originals = [source.view(torch.uint8) for source in sources]
        self.parts = [source.clone() for source in sources]
        self.layers = list(zip(*(part.split(pages) for part in self.parts), strict=True))
        self.bytes = sum(part.nbytes for part in self.parts)

    def through_plan(self, plan: Plan) -> Call:
        caches = [plan.wrap_cache(kv, index, scales="pow2") for kv, index in self.layers]
        host = HostCache(plan, len(caches), capacity_bytes=self.bytes, chunk_tokens=CHUNK_TOKENS)
        prompt = list(range(self.context))

        def store() -> None:
            host.clear()  # a prompt that is already held would cost nothing
            host.store(prompt, caches, self.page_numbers)

        def load() -> None:
            host.load(prompt, caches, self.page_numbers)

        return self._direction(store, load)

    def baselines(self) -> dict[str, ThroughPlan]:
        return {"pinned-copy": lambda _: self._plain_copy()}

    def _plain_copy(self) -> Call:
        """The same bytes in two dense copies."""
        pinned = [torch.empty_like(part, device="cpu", pin_memory=part.is_cuda) for part in self.parts]

        def copy(targets: list[Tensor], sources: list[Tensor]) -> None:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)

        return self._direction(lambda: copy(pinned, self.parts), lambda: copy(self.parts, pinned))

    def error(self, outputs: Outputs, number: int) -> float:
        if self.storing:
            self._erase()
            self._load()
        pairs = zip(self.parts, self.originals, strict=True)
        return float(not all(torch.equal(part.view(torch.uint8), original) for part, original in pairs))

    def _direction(self, store: Callable[[], None], load: Callable[[], None]) -> Call:
        for part, original in zip(self.parts, self.originals, strict=True):
            part.view(torch.uint8).copy_(original)
        self._load = load
        if not self.storing:
            store()
            self._erase()

        def call(number: int) -> Outputs:
            (store if self.storing else load)()
            return ()

        return call

    def _erase(self) -> None:
        if self.device.type == "cuda":  # a store may still be reading
            torch.cuda.synchronize(self.device)
        for part in self.parts:
            part.zero_()
