"""Packs scattered pages into records and back. A record is one page of every part, end to end."""

import math
import operator
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from mla_dispatch.inputs.staging import send

WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}

Mover = Callable[[Tensor, int], None]  # between uint8 records [n, record bytes] and the n pages from a given one on


def page_bytes(part: Tensor) -> int:
    return part.nbytes // part.shape[0]


class TorchPacker:
    """Serves one set of parts, call after call, without keeping them alive. It takes launches for every part."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self._parts = [weakref.ref(part) for part in parts]
        self._sizes = [page_bytes(part) for part in parts]
        self.record_bytes = sum(self._sizes)

    def serves(self, parts: Sequence[Tensor]) -> bool:
        return len(parts) == len(self._parts) and all(map(operator.is_, map(operator.call, self._parts), parts))

    def mover(self, parts: Sequence[Tensor], pages: list[int], *, pack: bool) -> Mover:
        numbers = send(np.array(pages), torch.int64, parts[0].device)
        flat = [part.detach().flatten(1).view(torch.uint8) for part in parts]

        def move(records: Tensor, first: int) -> None:
            piece = numbers[first : first + len(records)]
            for part, column in zip(flat, records.split(self._sizes, dim=1), strict=True):
                if pack:
                    column.copy_(part.index_select(0, piece))
                else:
                    part.index_copy_(0, piece, column)

        return move


class TritonPacker(TorchPacker):
    """One launch for all parts. With 61 layers, a launch for each takes longer than the copy over PCIe."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        super().__init__(parts)
        table: list[int] = []
        offset = 0
        for part, size in zip(parts, self._sizes, strict=True):
            table += (part.data_ptr(), part.stride(0) * part.itemsize, size, offset)
            offset += size
        self._word = WORDS[math.gcd(max(WORDS), *table)]
        self._table = np.array(table, dtype=np.int64)

    def mover(self, parts: Sequence[Tensor], pages: list[int], *, pack: bool) -> Mover:
        from mla_dispatch.offload.packing_kernel import move_pages

        table = send(np.concatenate([self._table, pages]), torch.int64, parts[0].device)

        def move(records: Tensor, first: int) -> None:
            words = records.view(self._word)
            move_pages[(words.shape[0], len(parts))](table, words, words.shape[1], first, PACK=pack, num_warps=8)

        return move
