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
PAGE_GAP = 256  # elements between strided pages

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
    index: Tensor

    def zeros(self, *size: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.zeros(size, dtype=dtype, device=self.kv.device)


class Draw:
    """Has a generator of its own, and names every dtype and device, so it neither reads nor moves torch's state."""

    def __init__(self, problem: Problem, device: torch.device, call: Call) -> None:
        self.problem, self.spec, self.device, self.tokens = problem, problem.spec, device, call.tokens
        self._kind = ROUTES[call.route][1]
        self._context = min(call.context, problem.max_context)
        self.table_width = ceil_div(self._context, problem.page_size)
        self.pages = max(self.table_width, ceil_div(call.tokens, problem.page_size)) + 1
        self.slots = self.pages * problem.page_size
        self._generator = torch.Generator().manual_seed(0)

    def batch(self) -> tuple[Batch, list[tuple[Tensor, int]]]:
        """A batch whose first request is the longest, and each token's pages and visible length."""
        tokens = self.tokens
        if self._kind == "ragged":
            counts = [count for count in (tokens - tokens // 3, tokens // 3) if count]
        else:
            next_n = DRAFT_TOKENS if self._kind == "speculative" else 1
            counts = [next_n] * (tokens // next_n)
        lengths = [max(self._context // (1 + r % 4), min(n, self._context)) for r, n in enumerate(counts)]
        table = torch.stack([self.shuffled(self.pages)[: self.table_width] for _ in counts])
        seq_lens = torch.tensor(lengths, dtype=torch.int32, device=self.device)
        if self._kind == "ragged":
            batch = Batch.ragged(table, seq_lens, counts)
        else:
            batch = Batch.decode(table, seq_lens, counts[0])
        return batch, [(table[request], visible) for request, visible in reference.visible_lengths(lengths, counts)]

    def empty_caches(self) -> tuple[Tensor, Tensor]:
        cache = allocate(self.problem, self.device, self.pages)
        kv, index = cache.part("kv"), cache.part("index")
        return (_spread(kv), _spread(index)) if self.problem.traits.strided_pages else (kv, index)

    def filled_kv(self) -> Tensor:
        layout = self.problem.kv_layout
        encoded = layout.encode(self.normal(self.slots, layout.latent_dim), self.normal(self.slots, layout.rope_dim))
        if isinstance(layout, Fp8DsMla) and self.problem.traits.scales == "arbitrary":
            layout.scales(*encoded).mul_(0.75)
        return layout.fill(self.empty_caches()[0], encoded)

    def filled_index(self) -> Tensor:
        layout = self.problem.index_layout
        return layout.fill(self.empty_caches()[1], layout.encode(self.normal(self.slots, layout.dim)))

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
    return pages.new_zeros(len(pages), size + PAGE_GAP)[:, :size].unflatten(1, pages.shape[1:])
