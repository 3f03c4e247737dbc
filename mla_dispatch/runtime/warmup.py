"""Calls every variant of a plan's kernels once, on scratch data, so that serving compiles nothing."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.facts import ROUTES
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.inputs.cache import Cache
from mla_dispatch.matrix.names import LAST_RESORT
from mla_dispatch.ops import attend, scores, top_k, write
from mla_dispatch.ops.samples import Scratch
from mla_dispatch.ops.select import SelectArgs
from mla_dispatch.problem import CacheTraits
from mla_dispatch.runtime.executor import Executor

SCRATCH_PAGES = 2


class CacheLayout(NamedTuple):
    """What a kernel may be specialized on. Page strides are in elements, and 0 for dense pages."""

    traits: CacheTraits
    kv_stride: int = 0
    index_stride: int = 0

    @classmethod
    def of(cls, cache: Cache) -> "CacheLayout":
        parts = cache.kv, cache.index
        return cls(cache.traits, *(0 if part is None or part.is_contiguous() else part.stride(0) for part in parts))


class Warmup:
    def __init__(self, executor: Executor, layout: CacheLayout, device: torch.device) -> None:
        self._executor, self._device, self._decision = executor, device, executor.decision
        self._problem = problem = executor.problem
        kv = self._pages(
            problem.row_bytes // problem.kv_layout.element_bytes, layout.kv_stride, problem.kv_layout.dtype
        )
        self._scratch = Scratch(
            problem, kv, self._pages(problem.index_layout.row_bytes, layout.index_stride, torch.uint8)
        )

    def run(self, max_next_n: int) -> None:
        counts = self._token_counts()
        for name, op in (("write", write), ("attend", attend)):
            # Torch's ops compile nothing, but a first call starts cuBLAS, which cannot start under capture.
            for tokens in counts if self._compiles(name) else [1]:
                for args in op.warm_up(self._scratch, tokens):
                    getattr(self._executor, name)(args)
        if self._compiles("scores") or self._compiles("top_k"):
            for batch in self._batches(counts, max_next_n):
                self._select(batch)

    def _compiles(self, op: str) -> bool:
        routes = [bands for route, bands in self._decision.routes.items() if ROUTES[route][0] == op]
        return any(band.rule.backend != LAST_RESORT for bands in routes for band in bands)

    def _token_counts(self) -> list[int]:
        """Both sides of every power of two, and of every edge between two kernels."""
        most = self._problem.max_tokens
        edges = {band.max_tokens for bands in self._decision.routes.values() for band in bands if band.max_tokens}
        edges |= {1 << power for power in range(most.bit_length())}
        return sorted({min(edge + step, most) for edge in edges for step in (0, 1)} | {most})

    def _batches(self, counts: list[int], max_next_n: int) -> Iterator[Batch]:
        problem = self._problem
        for pages in sorted({1, problem.max_pages}):
            # `select` cuts a longer batch into pieces of this size.
            most = problem.max_tokens if pages == 1 else self._executor.select.rows_per_piece(pages * problem.page_size)
            fitting = sorted({min(tokens, most) for tokens in counts})
            for next_n in range(1, max_next_n + 1):
                sizes = {size for tokens in fitting for size in (tokens, tokens // next_n, ceil_div(tokens, next_n))}
                for requests in sorted(size for size in sizes if 0 < size * next_n <= most):
                    yield Batch.decode(*self._tables(requests, pages), next_n)
            for tokens in fitting:
                yield Batch.ragged(*self._tables(1, pages), [tokens])
                yield Batch.ragged(*self._tables(tokens, pages), [1] * tokens)

    def _tables(self, requests: int, pages: int) -> tuple[torch.Tensor, torch.Tensor]:
        zeros = self._scratch.zeros
        return zeros(requests, pages, dtype=torch.int32), zeros(requests, dtype=torch.int32) + 1

    def _select(self, batch: Batch) -> None:
        problem, executor = self._problem, self._executor
        out = top_k.target(problem, self._device, batch.num_tokens, None)
        if not self._compiles("scores"):
            blank = self._scratch.zeros(batch.num_tokens, scores.width_of(problem, batch), dtype=torch.float32)
            executor.top_k(top_k.TopKArgs(blank, batch, out))
            return
        for args in scores.warm_up(self._scratch, batch):
            executor.select(SelectArgs(args, out))
            executor.top_k(top_k.TopKArgs(executor.scores(replace(args, out=None)), batch, out))

    def _pages(self, row: int, stride: int, dtype: torch.dtype) -> torch.Tensor:
        page_size = self._problem.page_size
        stride = stride or page_size * row
        storage = torch.zeros((SCRATCH_PAGES - 1) * stride + page_size * row, dtype=dtype, device=self._device)
        return storage.as_strided((SCRATCH_PAGES, page_size, row), (stride, row, 1))
