"""Inputs for small calls of one kernel: random ones to try it on, and blank ones to warm it up."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mla_dispatch import reference
from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.facts import ROUTES
from mla_dispatch.formats import Fp8DsMla
from mla_dispatch.formats.index import E2M1_MAX, FP4_GROUP
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.inputs.cache import allocate
from mla_dispatch.problem import Problem

DRAFT_TOKENS = 2  # of each request in a speculative batch
PAGE_GAP = 2304  # elements between strided pages; it keeps every format's alignment

# Called after the kernel: the relative error of what it gave. Infinite for an answer that is plainly wrong.
Measure = Callable[[], float]


class Call(NamedTuple):
    route: str
    tokens: int
    context: int


@dataclass(slots=True)
class Scratch:
    """Caches to warm up on, laid out as the real ones are."""

    problem: Problem
    kv: Tensor
    index: Tensor | None
    window: Tensor | None

    def zeros(self, *size: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.zeros(size, dtype=dtype, device=self.kv.device)


class Draw:
    """Has a generator of its own, and names every dtype and device, so it neither reads nor moves torch's state."""

    def __init__(self, problem: Problem, device: torch.device, call: Call) -> None:
        self.problem, self.spec, self.device, self.tokens = problem, problem.spec, device, call.tokens
        self.kind = ROUTES[call.route][1]
        # `context` counts slots, so that a layer with few of them is tried on as many.
        self._context = min(problem.storage.position(call.context - 1) + 1, problem.max_context)
        self.table_width = ceil_div(min(call.context, self._context), problem.page_size)
        self.pages = max(self.table_width, ceil_div(call.tokens, problem.page_size)) + 1
        self.slots = self.pages * problem.page_size
        self._generator = torch.Generator().manual_seed(0)

    def batch(self) -> tuple[Batch, list[tuple[Tensor, int]]]:
        """A batch whose first request is the longest, and each token's pages and how many tokens it sees."""
        tokens = self.tokens
        if self.kind == "ragged":
            counts = [count for count in (tokens - tokens // 3, tokens // 3) if count]
        else:
            next_n = DRAFT_TOKENS if self.kind == "speculative" else 1
            counts = [next_n] * (tokens // next_n)
        lengths = [max(self._context // (1 + r % 4), min(n, self._context)) for r, n in enumerate(counts)]
        table = torch.stack([self.shuffled(self.pages)[: self.table_width] for _ in counts])
        seq_lens = torch.tensor(lengths, dtype=torch.int32, device=self.device)
        if self.kind == "ragged":
            batch = Batch.ragged(table, seq_lens, counts)
        else:
            batch = Batch.decode(table, seq_lens, counts[0])
        return batch, [(table[request], visible) for request, visible in reference.visible_lengths(lengths, counts)]

    def keys_seen(self, tokens: int) -> int:
        return int(self.problem.visibility.count(torch.tensor(tokens, device="cpu")))

    def empty_caches(self, page_size: int | None = None) -> tuple[Tensor, Tensor | None]:
        problem = self.problem
        if page_size is None and problem.traits.other_page_size:
            page_size = 2 * problem.page_size
        pages = ceil_div(self.slots, page_size or problem.page_size)
        cache = allocate(problem, self.device, pages, page_size is None, page_size)
        if not problem.traits.strided_pages:
            return cache.part("kv"), cache.index
        return _spread(cache.part("kv")), None if cache.index is None else _spread(cache.index)

    def filled_kv(self, page_size: int | None = None) -> Tensor:
        layout, kv = self.problem.kv_layout, self.empty_caches(page_size)[0]
        slots = len(kv) * kv.shape[1]
        encoded = layout.encode(self.normal(slots, layout.latent_dim), self.normal(slots, layout.rope_dim))
        if isinstance(layout, Fp8DsMla) and self.problem.traits.scales == "arbitrary":
            layout.scales(*encoded).mul_(0.75)
        return layout.fill(kv, encoded)

    def filled_index(self) -> Tensor:
        layout = self.problem.index_layout
        index = torch.zeros(self.pages, layout.page_size, layout.row_bytes, dtype=torch.uint8, device=self.device)
        encoded = layout.encode(self.normal(self.pages * layout.page_size, layout.dim))
        return layout.fill(_spread(index) if self.problem.traits.strided_pages else index, encoded)

    def normal(self, *shape: int, std: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.mul_(std).to(self.device, torch.bfloat16)

    def exact(self, *shape: int) -> Tensor:
        """Values that e4m3 and e2m1 both hold without rounding, under a different scale in each row."""
        codes = torch.randint(len(reference.E2M1_VALUES), shape, generator=self._generator, device="cpu")
        exponents = torch.randint(-3, 2, (*shape[:-1], 1), generator=self._generator, device="cpu")
        values = torch.tensor(reference.E2M1_VALUES, dtype=torch.float32, device="cpu")[codes]
        values[..., ::FP4_GROUP] = E2M1_MAX
        return values.ldexp(exponents).to(self.device, torch.bfloat16)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, dtype=torch.int32, device="cpu").to(self.device)


def _spread(pages: Tensor) -> Tensor:
    size = pages[0].numel()
    return pages.new_zeros(len(pages), pages.stride(0) + PAGE_GAP)[:, :size].unflatten(1, pages.shape[1:])
