"""RoPE as one matrix for each token.

A batched product then rotates all heads in one launch, whichever way the dimensions are paired, and can write
straight into the absorbed query. Elementwise RoPE takes seven launches, and a decode step is bound by launches.
"""

import functools

import torch
from torch import Tensor


class Rotations:
    """Each token's two matrices, as views of one row. The indexer's passes on the dimensions past its RoPE part."""

    def __init__(self, entries: Tensor, rope_dim: int, index_dim: int) -> None:
        main, index = entries.split_with_sizes((rope_dim**2, index_dim**2), 1)
        self.entries = entries
        self.main = main.view(len(entries), rope_dim, rope_dim)
        self.index = index.view(len(entries), index_dim, index_dim)

    def over(self, entries: Tensor) -> "Rotations":
        return Rotations(entries, self.main.shape[1], self.index.shape[1])


def rotations(cos: Tensor, sin: Tensor, index_dim: int, index_interleaved: bool) -> Rotations:
    """From the model's [T, rope_dim] tables, whose two halves are equal."""
    rope_dim = cos.shape[1]
    pairs = rope_dim // 2
    basis, unit = _basis(rope_dim, index_dim, index_interleaved, cos.dtype, cos.device)
    entries = torch.addmm(unit, torch.cat([cos[:, :pairs], sin[:, :pairs]], dim=1), basis)
    return Rotations(entries, rope_dim, index_dim)


@functools.cache
def _basis(
    rope_dim: int, index_dim: int, index_interleaved: bool, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Where each cosine and sine goes in the two matrices, and their constant part."""
    signs = [_signs(rope_dim, rope_dim, interleaved=True), _signs(rope_dim, index_dim, index_interleaved)]
    passed = torch.diag((torch.arange(index_dim) >= rope_dim).float())
    unit = torch.cat([torch.zeros(rope_dim**2), passed.flatten()])
    return torch.cat(signs, dim=1).to(device, dtype), unit.to(device, dtype)


def _signs(rope_dim: int, width: int, interleaved: bool) -> Tensor:
    """Like transformers, reads pairs interleaved or half-split, and always writes them half-split."""
    pairs = rope_dim // 2
    low = torch.arange(pairs)
    high = low + pairs
    real, imaginary = (2 * low, 2 * low + 1) if interleaved else (low, high)
    signs = torch.zeros(rope_dim, width, width)  # [cosines then sines, from, to]
    signs[low, real, low] = signs[low, imaginary, high] = signs[high, real, high] = 1
    signs[high, imaginary, low] = -1
    return signs.flatten(1)
