"""Small random calls of one kernel, and how far its answers lie from the reference."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mla_dispatch import formats, reference
from mla_dispatch.inputs import codec
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.inputs.cache import allocate
from mla_dispatch.matrix.names import ROUTES
from mla_dispatch.problem import Problem
from mla_dispatch.runtime.routing import Kernel

DRAFT_TOKENS = 2  # of each request in a speculative batch
PAGE_GAP = 256  # elements between strided pages

# Called after the kernel: the relative error of what it gave. Infinite for an answer that is plainly wrong.
Measure = Callable[[], float]


@dataclass(frozen=True)
class Call:
    route: str
    tokens: int
    context: int


class Sample:
    """Draws from a generator of its own, and names every dtype and device, so it neither reads nor moves
    the caller's torch state."""

    def __init__(self, problem: Problem, device: torch.device, call: Call) -> None:
        self._problem, self._spec, self._device = problem, problem.spec, device
        self._op, self._kind = ROUTES[call.route]
        self._tokens = call.tokens
        self._context = min(call.context, problem.max_context)
        self._table_width = math.ceil(self._context / problem.page_size)
        self._pages = max(self._table_width, math.ceil(call.tokens / problem.page_size)) + 1
        self._slots = self._pages * problem.page_size
        self._generator = torch.Generator().manual_seed(0)

    def run(self, kernel: Kernel) -> Measure:
        ops = {"write": self._write, "scores": self._scores, "top_k": self._top_k, "attend": self._attend}
        return ops[self._op](kernel)

    def _write(self, kernel: Kernel) -> Measure:
        spec, tokens = self._spec, self._tokens
        kv, index = self._empty_caches()
        rows, keys = self._exact(tokens, spec.head_dim), self._exact(tokens, spec.index_dim)
        slots = self._shuffled(self._slots)[:tokens]
        slots[1:2] = -1
        latent, rope = (part.contiguous() for part in rows.split([spec.kv_lora_rank, spec.rope_dim], 1))
        kernel(kv, index, latent, rope if spec.rope_dim else None, keys, slots)

        def measure() -> float:
            every_slot = torch.arange(self._slots, device=self._device)
            stored_rows = reference.read_kv(kv, every_slot, spec.kv_lora_rank, spec.rope_dim)
            stored = torch.cat([stored_rows, reference.read_index(index, every_slot[: self._pages], spec.index_dim)], 1)
            expected = torch.zeros_like(stored)
            expected[slots[slots >= 0].long()] = torch.cat([rows, keys], 1)[slots >= 0].double()
            return reference.relative_error(stored, expected)

        return measure

    def _scores(self, kernel: Kernel) -> Measure:
        spec, layout = self._spec, self._problem.index_layout
        _, index = self._empty_caches()
        encoded = codec.encode_index(layout, self._normal(self._slots, spec.index_dim))
        for region, rows in zip(codec.split_index_pages(layout, index), encoded, strict=True):
            region.copy_(rows.view(region.shape))
        batch, seen = self._batch()
        q = self._exact(self._tokens, spec.index_heads, spec.index_dim)
        weights = self._normal(self._tokens, spec.index_heads).float()
        width = self._table_width * layout.page_size
        out = weights.new_zeros(self._tokens, math.ceil(width / 4) * 4)[:, :width]
        scores = kernel(index, q, weights, batch, out)

        def measure() -> float:
            expected = [reference.score_row(index, pages, n, q[t], weights[t]) for t, (pages, n) in enumerate(seen)]
            actual = [scores[t, :n] for t, (_, n) in enumerate(seen)]
            return reference.relative_error(torch.cat(actual), torch.cat(expected))

        return measure

    def _top_k(self, kernel: Kernel) -> Measure:
        page_size = self._problem.page_size
        batch, seen = self._batch()
        scores = self._normal(self._tokens, self._table_width * page_size).float()  # bf16 values, so many ties
        out = scores.new_zeros((self._tokens, self._spec.topk), dtype=torch.int32)
        kernel(scores.clone(), batch, out)

        def measure() -> float:
            rows = (
                reference.is_exact_top_k(scores[t, :n], pages, page_size, out[t]) for t, (pages, n) in enumerate(seen)
            )
            return 0.0 if all(rows) else math.inf

        return measure

    def _attend(self, kernel: Kernel) -> Measure:
        spec, kv = self._spec, self._filled_kv()
        q = self._normal(self._tokens, spec.num_heads, spec.head_dim, std=1 / (spec.softmax_scale * spec.head_dim**0.5))
        slots = torch.full((self._tokens, spec.topk), -1, dtype=torch.int32, device=self._device)
        for token in range(self._tokens):
            count = 0 if token == 2 else min(spec.topk, self._slots) // (1 + token % 3)
            slots[token, self._shuffled(spec.topk)[:count]] = self._shuffled(self._slots)[:count]
        out, lse = kernel(kv, q, slots, None, True)

        def measure() -> float:
            expected, expected_lse = reference.attend(kv, q, slots, spec.softmax_scale, spec.kv_lora_rank)
            empty = expected_lse.isinf()
            if not torch.equal(lse == -math.inf, empty):
                return math.inf
            lse_error = reference.relative_error(lse[~empty], expected_lse[~empty])
            return max(reference.relative_error(out, expected), lse_error)

        return measure

    def _batch(self) -> tuple[Batch, list[tuple[Tensor, int]]]:
        """A batch whose first request is the longest, and each token's pages and visible length."""
        tokens = self._tokens
        if self._kind == "ragged":
            counts = [count for count in (tokens - tokens // 3, tokens // 3) if count]
        else:
            next_n = DRAFT_TOKENS if self._kind == "speculative" else 1
            counts = [next_n] * (tokens // next_n)
        lengths = [max(self._context // (1 + r % 4), min(n, self._context)) for r, n in enumerate(counts)]
        table = torch.stack([self._shuffled(self._pages)[: self._table_width] for _ in counts])
        seq_lens = torch.tensor(lengths, dtype=torch.int32, device=self._device)
        if self._kind == "ragged":
            batch = Batch.ragged(table, seq_lens, counts)
        else:
            batch = Batch.decode(table, seq_lens, counts[0])
        return batch, [(table[request], visible) for request, visible in reference.visible_lengths(lengths, counts)]

    def _filled_kv(self) -> Tensor:
        layout = self._problem.kv_layout
        kv, _ = self._empty_caches()
        latent, rope = self._normal(self._slots, layout.latent_dim), self._normal(self._slots, layout.rope_dim)
        rows = codec.encode_kv(layout, latent, rope)
        if layout.quantized and self._problem.traits.scales == "arbitrary":
            rows[:, layout.scale_offset : layout.rope_offset].view(torch.float32).mul_(0.75)
        kv[..., : rows.shape[1]] = rows.unflatten(0, kv.shape[:2])
        return kv

    def _empty_caches(self) -> tuple[Tensor, Tensor]:
        cache = allocate(self._problem, self._device, self._pages)
        assert cache.kv is not None
        assert cache.index is not None
        if not self._problem.traits.strided_pages:
            return cache.kv, cache.index
        return _spread(cache.kv), _spread(cache.index)

    def _normal(self, *shape: int, std: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.mul_(std).to(self._device, torch.bfloat16)

    def _exact(self, *shape: int) -> Tensor:
        """Values that e4m3 and e2m1 both hold without rounding, under a different scale in each row."""
        codes = torch.randint(len(reference.E2M1_VALUES), shape, generator=self._generator, device="cpu")
        exponents = torch.randint(-3, 2, (*shape[:-1], 1), generator=self._generator, device="cpu")
        values = torch.tensor(reference.E2M1_VALUES, dtype=torch.float32, device="cpu")[codes]
        values[..., :: formats.FP4_GROUP] = formats.E2M1_MAX
        return values.ldexp(exponents).to(self._device, torch.bfloat16)

    def _shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, dtype=torch.int32, device="cpu").to(self._device)


def _spread(pages: Tensor) -> Tensor:
    size = pages[0].numel()
    return pages.new_zeros(len(pages), size + PAGE_GAP)[:, :size].unflatten(1, pages.shape[1:])
