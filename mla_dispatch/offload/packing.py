"""Packs scattered pages into records and back. A record is one page of every part, end to end."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


def page_bytes(part: Tensor) -> int:
    return part.nbytes // part.shape[0]


def _upload(values: list[int], device: torch.device) -> Tensor:
    # torch's pinned allocator holds a block back until the copies from it have finished.
    return torch.tensor(values, dtype=torch.int64, pin_memory=device.type == "cuda").to(device, non_blocking=True)


class TorchPacker:
    """A launch or two for every part."""

    def __init__(self, parts: Sequence[Tensor], pages: list[int]) -> None:
        self._parts = [part.detach().flatten(1).view(torch.uint8) for part in parts]
        self._pages = _upload(pages, parts[0].device)

    def move(self, records: Tensor, first: int, *, pack: bool) -> None:
        """Between uint8 `records` [n, record bytes] and `pages[first : first + n]`."""
        pages = self._pages[first : first + len(records)]
        columns = records.split([part.shape[1] for part in self._parts], dim=1)
        for part, column in zip(self._parts, columns, strict=True):
            if pack:
                column.copy_(part.index_select(0, pages))
            else:
                part.index_copy_(0, pages, column)


class TritonPacker:
    """One launch for all parts. With 61 layers, a launch for each takes longer than the copy over PCIe."""

    def __init__(self, parts: Sequence[Tensor], pages: list[int]) -> None:
        table: list[int] = []
        offset = 0
        for part in parts:
            size = page_bytes(part)
            table += (part.data_ptr(), part.stride(0) * part.itemsize, size, offset)
            offset += size
        self._word = WORDS[math.gcd(max(WORDS), *table)]
        self._parts = len(parts)
        self._table = _upload(table + pages, parts[0].device)

    def move(self, records: Tensor, first: int, *, pack: bool) -> None:
        from mla_dispatch.offload.packing_kernel import move_pages

        words = records.view(self._word)
        move_pages[(words.shape[0], self._parts)](self._table, words, words.shape[1], first, PACK=pack, num_warps=8)
