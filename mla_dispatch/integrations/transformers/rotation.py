"""RoPE as one matrix for each token.

A batched product then rotates all heads in one launch, whichever way the dimensions are paired, and can write
straight into the absorbed query. Elementwise RoPE takes seven launches, and a decode step is bound by launches.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor


class Pairing(NamedTuple):
    """Whether a model pairs neighbours or the two halves, and where the RoPE part of its indexer lies."""

    interleaved: bool
    index_interleaved: bool
    index_rope_last: bool


class Rotations:
    """Each token's two matrices, as views of one row. The indexer's passes on the dimensions outside its RoPE part."""

    def __init__(self, entries: Tensor, rope_dim: int, index_dim: int) -> None:
        main, index = entries.split_with_sizes((rope_dim**2, index_dim**2), 1)
        self.entries = entries
        self.main = main.view(len(entries), rope_dim, rope_dim)
        self.index = index.view(len(entries), index_dim, index_dim)

    def over(self, entries: Tensor) -> "Rotations":
        return Rotations(entries, self.main.shape[1], self.index.shape[1])


def rotations(cos: Tensor, sin: Tensor, index_dim: int, pairing: Pairing) -> Rotations:
    """From tables of [T, pairs]. An `index_dim` of 0 leaves the second matrix out."""
    rope_dim = 2 * cos.shape[1]
    basis, unit = _basis(rope_dim, index_dim, pairing, cos.dtype, cos.device)
    return Rotations(torch.addmm(unit, torch.cat([cos, sin], dim=1), basis), rope_dim, index_dim)


def turned(key: Tensor, turn: Tensor) -> Tensor:
    return torch.bmm(key.to(turn.dtype).unsqueeze(1), turn).squeeze(1).bfloat16()


@functools.cache
def _basis(
    rope_dim: int, index_dim: int, pairing: Pairing, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Where each cosine and sine goes in the two matrices, and their constant part."""
    index, passed = torch.zeros(rope_dim, index_dim, index_dim), torch.eye(index_dim)
    if index_dim:
        part = slice(-rope_dim, None) if pairing.index_rope_last else slice(rope_dim)
        index[:, part, part], passed[part] = _signs(rope_dim, pairing.index_interleaved), 0
    basis = torch.cat([_signs(rope_dim, pairing.interleaved).flatten(1), index.flatten(1)], dim=1)
    return basis.to(device, dtype), torch.cat([torch.zeros(rope_dim**2), passed.flatten()]).to(device, dtype)


def _signs(rope_dim: int, interleaved: bool) -> Tensor:
    """Reads pairs interleaved or half-split, and always writes them half-split, which changes no product."""
    pairs = rope_dim // 2
    low = torch.arange(pairs)
    high = low + pairs
    real, imaginary = (2 * low, 2 * low + 1) if interleaved else (low, high)
    signs = torch.zeros(rope_dim, rope_dim, rope_dim)  # [cosines then sines, from, to]
    signs[low, real, low] = signs[low, imaginary, high] = signs[high, real, high] = 1
    signs[high, imaginary, low] = -1
    return signs
