"""Caches full of random tokens, shared by every cell."""

from collections.abc import Callable

import torch
from torch import Tensor

from mla_dispatch.formats.base import Layout, Regions
from mla_dispatch.inputs import cache as caches
from mla_dispatch.problem import Problem

LARGE_SLOTS = 1 << 21  # far beyond any L2
SMALL_SLOTS = 1 << 10
WINDOW_PAGE = 256
FILL_SLOTS = 1 << 17  # bounds the encoder's temporaries


class Pools:
    """`small` is for a run whose times mean nothing."""

    def __init__(self, device: torch.device, small: bool) -> None:
        self.device = device
        self.small = small
        self.least_slots = SMALL_SLOTS if small else LARGE_SLOTS
        self._held: dict[str, tuple[Layout, Tensor]] = {}

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def kv(self, problem: Problem, pages: int) -> Tensor:
        return self._rows("kv", problem, pages, problem.page_size)

    def window(self, problem: Problem) -> Tensor:
        return self._rows("window", problem, self.least_slots // WINDOW_PAGE, WINDOW_PAGE)

    def index(self, problem: Problem, pages: int) -> Tensor:
        layout = problem.index_layout

        def allocate() -> Tensor:
            return torch.empty((pages, layout.page_size, layout.row_bytes), dtype=torch.uint8, device=self.device)

        return self._hold("index", layout, pages, allocate, lambda rows: layout.encode(self.normal(rows, layout.dim)))

    def _rows(self, name: str, problem: Problem, pages: int, page_size: int) -> Tensor:
        layout = problem.kv_layout

        def allocate() -> Tensor:
            return caches.allocate(problem, self.device, pages, False, page_size).part("kv")

        def encode(rows: int) -> Regions:
            return layout.encode(self.normal(rows, layout.latent_dim), self.normal(rows, layout.rope_dim))

        return self._hold(name, layout, pages, allocate, encode)

    def _hold(
        self, name: str, layout: Layout, pages: int, allocate: Callable[[], Tensor], encode: Callable[[int], Regions]
    ) -> Tensor:
        """Keeps one pool of each name, and refills it only for another layout or for more pages."""
        if name not in self._held or self._held[name][0] != layout or len(self._held[name][1]) < pages:
            if self._held.pop(name, None) and self.device.type == "cuda":
                torch.cuda.empty_cache()
            pool = allocate()
            for piece in pool.split(max(1, FILL_SLOTS // pool.shape[1])):
                layout.fill(piece, encode(piece.shape[:2].numel()))
            self._held[name] = layout, pool
        return self._held[name][1][:pages]
