"""Calls every variant of a plan's kernels once, on scratch data, so that serving compiles nothing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.facts import ROUTES
from mla_dispatch.formats.base import Layout
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.inputs.cache import Cache
from mla_dispatch.matrix.names import LAST_RESORT
from mla_dispatch.ops import addressing, attend, scores, write
from mla_dispatch.ops.addressing import SlotArgs
from mla_dispatch.ops.glue import Glue
from mla_dispatch.ops.picker import Picks
from mla_dispatch.ops.samples import Scratch
from mla_dispatch.ops.select import SelectArgs
from mla_dispatch.ops.top_k import TopKArgs
from mla_dispatch.problem import CacheTraits, Problem
from mla_dispatch.runtime.executor import Executor
from mla_dispatch.runtime.rehearsal import rehearse_scores

SCRATCH_PAGES = 2


class CacheLayout(NamedTuple):
    """What a kernel may be specialized on. Page strides are in elements, and 0 for pages as we allocate them."""

    traits: CacheTraits
    page_size: int
    kv_stride: int = 0
    index_stride: int = 0

    @classmethod
    def of(cls, problem: Problem, cache: Cache, traits: CacheTraits) -> "CacheLayout":
        strides = (
            part.stride(0) if part is not None and traits.strided_pages else 0 for part in (cache.kv, cache.index)
        )
        return cls(traits, problem.page_size if cache.kv is None else cache.kv.shape[1], *strides)


class Warmup:
    """Makes no exchange with other ranks, which may have other kernels to warm."""

    def __init__(
        self,
        executor_of: Callable[[CacheTraits], Executor],
        layout: CacheLayout,
        layouts: Sequence[CacheLayout],
        device: torch.device,
    ) -> None:
        self._executor = executor = executor_of(layout.traits)
        self._device, self._decision, self._problem = device, executor.decision, executor.problem
        problem, index = executor.problem, None
        if problem.spec.index_heads and not layout.traits.other_page_size:
            index = self._pages(problem.index_layout, problem.index_layout.page_size, layout.index_stride)
        self._scratch = Scratch(problem, self._kv(layout), index, None)
        self._windows = [
            (executor_of(layout.traits.with_window(near.traits)), replace(self._scratch, window=self._kv(near)))
            for near in layouts
            if problem.window and near.traits.padded_rows == layout.traits.padded_rows
        ]

    def run(self, max_next_n: int) -> None:
        counts = self._token_counts()
        # Torch's ops compile nothing, but a first call starts cuBLAS, which cannot start under capture.
        for tokens in counts if self._compiles("write") else [1]:
            for written in write.warm_up(self._scratch, tokens):
                self._executor.write(written)
        for executor, scratch in [(self._executor, self._scratch), *self._windows]:
            for tokens in counts if self._compiles("attend") else [1]:
                for args in attend.warm_up(scratch, tokens):
                    Executor.attend(executor, args)
        if self._scratch.index is not None and (self._compiles("scores") or self._compiles("top_k")):
            for batch in self._batches(counts, max_next_n):
                self._select(batch)
            rehearse_scores(self._executor, self._scratch.index)
        if type(self._executor.glue) is not Glue:
            for tokens in counts:
                self._glue(tokens)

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
            width = pages * problem.index_layout.page_size
            most = problem.max_tokens if pages == 1 else self._executor.selector.rows_per_piece(width)
            fitting = sorted({min(tokens, most) for tokens in counts})
            for next_n in range(1, max_next_n + 1):
                sizes = {size for tokens in fitting for size in (tokens, tokens // next_n, ceil_div(tokens, next_n))}
                for requests in sorted(size for size in sizes if 0 < size * next_n <= most):
                    yield Batch.decode(*self._tables(requests, pages), next_n)
            if most < problem.max_tokens:
                yield Batch.ragged(*self._tables(1, pages), [most + 1])
            for tokens in fitting:
                yield Batch.ragged(*self._tables(1, pages), [tokens])
                table, lengths = self._tables(tokens, pages)
                yield Batch.ragged(table, lengths, [1] * tokens)
                yield self._executor.mapped(Batch.ragged(table, lengths, lengths, num_tokens=tokens))

    def _tables(self, requests: int, pages: int) -> tuple[torch.Tensor, torch.Tensor]:
        zeros = self._scratch.zeros
        return zeros(requests, pages, dtype=torch.int32), zeros(requests, dtype=torch.int32) + 1

    def _select(self, batch: Batch) -> None:
        problem, executor, zeros, tokens = self._problem, self._executor, self._scratch.zeros, batch.num_tokens
        slots, positions = (zeros(tokens, problem.spec.slot_width, dtype=torch.int32) for _ in range(2))
        if not self._compiles("scores"):
            blank = zeros(tokens, scores.width_of(problem, batch), dtype=torch.float32)
            Executor.top_k(executor, TopKArgs(blank, batch, slots))
            return
        for args in scores.warm_up(self._scratch, batch):
            executor.selector(SelectArgs(replace(args), Picks(slots)))
            if args.candidates is None:
                Executor.top_k(executor, TopKArgs(executor.scores(replace(args)), batch, slots))
                blocks = (
                    zeros(tokens, problem.spec.candidate_blocks, dtype=torch.int32)
                    if problem.candidate_columns
                    else None
                )
                executor.selector(SelectArgs(replace(args), Picks(slots, positions, blocks)))
            else:
                executor.selector(SelectArgs(replace(args), Picks(slots, positions)))
            if problem.shard and problem.shard.kind == "context":
                executor.selector(SelectArgs(replace(args), Picks(None, keys=slots.long())))

    def _glue(self, tokens: int) -> None:
        problem, executor, zeros, spec = self._problem, self._executor, self._scratch.zeros, self._problem.spec
        table, lengths = self._tables(tokens, 1)
        on_device = Batch.ragged(table, lengths, lengths, num_tokens=tokens)
        for batch in (Batch.decode(table, lengths), on_device):
            for ratio in {1, problem.tokens_per_row}:
                pool = batch, ratio, problem.share, self._scratch.kv.shape[1]
                executor.new_slots(SlotArgs(*pool, zeros(tokens, dtype=torch.int32)))
                for width in {spec.slot_width, spec.window} - {0}:
                    slots = zeros(tokens, width, dtype=torch.int32)
                    executor.recent(SlotArgs(*pool, slots))
                    executor.slots_at(SlotArgs(*pool, slots, slots))
        cache = Cache(self._scratch.kv, self._scratch.index, problem.traits, "")
        for dtype in write.SLOT_DTYPES:
            nowhere = zeros(tokens, dtype=dtype) - 1
            executor.copy_slots(addressing.copy_arguments(problem, self._device, cache, nowhere, nowhere))
        if problem.shard and problem.shard.kind == "context":
            world, heads = problem.shard.world, spec.num_heads // problem.shard.world
            keys = zeros(world, tokens, spec.topk, dtype=torch.int64)
            executor.glue.keep_best(keys, problem.shard.rank, keys[0].int())
            outs, lse = [zeros(tokens, heads, spec.value_dim)] * world, zeros(tokens, heads, dtype=torch.float32)
            for sink in (None, lse[0]):
                executor.glue.merge(outs, [lse] * world, sink)

    def _kv(self, layout: CacheLayout) -> torch.Tensor:
        return self._pages(self._problem.kv_layout, layout.page_size, layout.kv_stride, self._problem.row_bytes)

    def _pages(self, layout: Layout, page_size: int, stride: int, row_bytes: int = 0) -> torch.Tensor:
        row_bytes, size = row_bytes or layout.row_bytes, layout.dtype.itemsize
        row, stride = row_bytes // size, stride or layout.page_stride(page_size, row_bytes) // size
        storage = torch.zeros((SCRATCH_PAGES - 1) * stride + page_size * row, dtype=layout.dtype, device=self._device)
        return storage.as_strided((SCRATCH_PAGES, page_size, row), (stride, row, 1))
