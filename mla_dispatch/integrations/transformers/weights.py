"""Reads kv_b_proj as a matrix, however it is stored."""

from typing import Any

import torch
from torch import Tensor, nn


class UpProjection:
    """The two halves of kv_b_proj: keys [heads, nope, rank], folded into the query, and values [heads, rank, v]."""

    def __init__(self, heads: int, key_dim: int) -> None:
        self._heads = heads
        self._key_dim = key_dim
        self._kept: tuple[object, Tensor, tuple[Tensor, Tensor]] | None = None

    def halves(self, linear: Any, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
        weight = linear.weight
        quantized = weight.dtype == torch.float8_e4m3fn and hasattr(linear, "weight_scale_inv")
        if weight.device != device or not (quantized or type(linear) is nn.Linear):
            # Adapters, offloading and other quantizers show their matrix by what they make of the identity.
            identity = torch.eye(linear.in_features, dtype=dtype, device=device)
            return self._split(linear(identity).T.contiguous().to(dtype))
        stamp = (dtype, _stamp(weight), _stamp(linear.weight_scale_inv) if quantized else None)
        if self._kept is None or self._kept[0] != stamp:
            matrix = dequantize(weight, linear.weight_scale_inv, linear.block_size) if quantized else weight.detach()
            # Holding the weight keeps another from taking its address.
            self._kept = stamp, weight.detach(), self._split(matrix.to(dtype))
        return self._kept[2]

    def forget(self) -> None:
        self._kept = None

    def _split(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        by_head = matrix.unflatten(0, (self._heads, -1))
        return by_head[:, : self._key_dim], by_head[:, self._key_dim :].mT

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_kept": None}


def dequantize(weight: Tensor, scales: Tensor, block: tuple[int, int] | None) -> Tensor:
    """One scale for each block, where the last blocks may be partial, or one for the whole matrix."""
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    if block is not None:
        rows, columns = weight.shape
        scales = scales.repeat_interleave(block[0], dim=0)[:rows].repeat_interleave(block[1], dim=1)[:, :columns]
    return weight.float() * scales


def _stamp(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version
