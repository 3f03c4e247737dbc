"""Caches full of random tokens, shared by every cell."""

from collections.abc import Callable

import torch
from torch import Tensor

from mla_dispatch.problem import Problem

LARGE_SLOTS = 1 << 21  # far beyond any L2
SMALL_SLOTS = 1 << 10
FILL_SLOTS = 1 << 17  # bounds the encoder's temporaries


class Pools:
    """`small` is for a run whose times mean nothing."""

    def __init__(self, device: torch.device, small: bool) -> None:
        self.device = device
        self.small = small
        self.least_slots = SMALL_SLOTS if small else LARGE_SLOTS
        self._held: dict[str, tuple[object, Tensor]] = {}

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def kv(self, problem: Problem, pages: int) -> Tensor:
        layout = problem.kv_layout

        def encode(count: int) -> Tensor:
            rows = count * problem.page_size
            encoded = layout.encode(self.normal(rows, layout.latent_dim), self.normal(rows, layout.rope_dim))
            return _pages(encoded, count)

        return self._hold("kv", (layout, problem.page_size), pages, problem.page_size, encode)

    def index(self, problem: Problem, pages: int) -> Tensor:
        layout = problem.index_layout

        def encode(count: int) -> Tensor:
            parts = layout.encode(self.normal(count * problem.page_size, layout.dim))
            return _pages(parts, count)

        return self._hold("index", layout, pages, problem.page_size, encode)

    def _hold(self, name: str, layout: object, pages: int, page_size: int, encode: Callable[[int], Tensor]) -> Tensor:
        """Keeps one pool of each name, and refills it only for another layout or for more pages."""
        if name not in self._held or self._held[name][0] != layout or len(self._held[name][1]) < pages:
            if self._held.pop(name, None) and self.device.type == "cuda":
                torch.cuda.empty_cache()
            sample, step = encode(1), max(1, FILL_SLOTS // page_size)
            pool = sample.new_empty((pages, *sample.shape[1:]))
            for piece in pool.split(step):
                piece.copy_(encode(len(piece)))
            self._held[name] = layout, pool
        return self._held[name][1][:pages]


def _pages(regions: tuple[Tensor, ...], count: int) -> Tensor:
    return torch.cat([region.reshape(count, -1) for region in regions], 1).view(count, len(regions[0]) // count, -1)
