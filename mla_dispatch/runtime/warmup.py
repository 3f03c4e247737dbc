"""Calls every variant of a plan's kernels once, on scratch data, so that serving compiles nothing."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from mla_dispatch.inputs.batch import Batch
from mla_dispatch.inputs.cache import Cache
from mla_dispatch.matrix.names import LAST_RESORT, ROUTES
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
        self._executor, self._device = executor, device
        self._decision = executor.kernels.decision
        self._problem = problem = self._decision.problem
        kv_layout = problem.kv_layout
        kv_dtype = torch.uint8 if kv_layout.quantized else torch.bfloat16
        self._kv = self._pages(problem.row_bytes // kv_layout.element_bytes, layout.kv_stride, kv_dtype)
        self._index = self._pages(problem.index_layout.row_bytes, layout.index_stride, torch.uint8)

    def run(self, max_next_n: int) -> None:
        counts = self._token_counts()
        # Torch's ops compile nothing, but a first call starts cuBLAS, which cannot start under capture.
        for tokens in counts if self._compiles("write") else [1]:
            self._write(tokens)
        for tokens in counts if self._compiles("attend") else [1]:
            self._attend(tokens)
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

    def _write(self, tokens: int) -> None:
        spec = self._problem.spec
        latent, key = self._zeros(tokens, spec.kv_lora_rank), self._zeros(tokens, spec.index_dim)
        rope = self._zeros(tokens, spec.rope_dim) if spec.rope_dim else None
        for dtype in (torch.int32, torch.int64):
            slots = self._zeros(tokens, dtype=dtype) - 1
            self._executor.write(self._kv, self._index, latent, rope, key, slots)
            self._executor.write(self._kv, None, latent, rope, None, slots)
            self._executor.write(None, self._index, None, None, key, slots)

    def _attend(self, tokens: int) -> None:
        spec = self._problem.spec
        q, slots = self._zeros(tokens, spec.num_heads, spec.head_dim), self._zeros(tokens, spec.topk, dtype=torch.int32)
        for want_lse in (False, True):
            self._executor.attend(self._kv, q, slots, None, want_lse)

    def _batches(self, counts: list[int], max_next_n: int) -> Iterator[Batch]:
        for pages in sorted({1, self._problem.max_pages}):
            # `select` cuts a longer batch into pieces of this size.
            most = self._problem.max_tokens if pages == 1 else self._executor.rows_per_piece(pages)
            fitting = sorted({min(tokens, most) for tokens in counts})
            for next_n in range(1, max_next_n + 1):
                sizes = {size for tokens in fitting for size in (tokens, tokens // next_n, -(-tokens // next_n))}
                for requests in sorted(size for size in sizes if 0 < size * next_n <= most):
                    yield Batch.decode(*self._tables(requests, pages), next_n)
            for tokens in fitting:
                yield Batch.ragged(*self._tables(1, pages), [tokens])
                yield Batch.ragged(*self._tables(tokens, pages), [1] * tokens)

    def _tables(self, requests: int, pages: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self._zeros(requests, pages, dtype=torch.int32), self._zeros(requests, dtype=torch.int32) + 1

    def _select(self, batch: Batch) -> None:
        spec, tokens, executor = self._problem.spec, batch.num_tokens, self._executor
        if not self._compiles("scores"):
            width = batch.block_table.shape[1] * self._problem.page_size
            executor.top_k(self._zeros(tokens, width, dtype=torch.float32), batch, None)
            return
        weights = self._zeros(tokens, spec.index_heads, dtype=torch.float32)
        for dtype in (torch.bfloat16, torch.float8_e4m3fn):
            q = self._zeros(tokens, spec.index_heads, spec.index_dim, dtype=dtype)
            executor.select(self._index, q, weights, batch, None)
            executor.top_k(executor.scores(self._index, q, weights, batch, None), batch, None)

    def _zeros(self, *size: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.zeros(size, dtype=dtype, device=self._device)

    def _pages(self, row: int, stride: int, dtype: torch.dtype) -> torch.Tensor:
        page_size = self._problem.page_size
        stride = stride or page_size * row
        storage = self._zeros((SCRATCH_PAGES - 1) * stride + page_size * row, dtype=dtype)
        return storage.as_strided((SCRATCH_PAGES, page_size, row), (stride, row, 1))
