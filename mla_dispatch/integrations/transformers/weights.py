"""Reads a layer's weights, however they are stored. Nothing is kept: no flag tells when `weight.data` has changed."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from mla_dispatch.integrations.transformers.survey import rewired


def up_projection(module: Any, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """The two halves of kv_b_proj: keys [heads, nope, rank], folded into the query, and values [heads, rank, v]."""
    by_head = _matrix(module.kv_b_proj, dtype, device).view(module.num_heads, -1, module.kv_lora_rank)
    keys, values = by_head.split_with_sizes((module.qk_nope_head_dim, module.v_head_dim), 1)
    return keys, values.mT


def _matrix(linear: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    weight = linear.weight
    if weight.device == device and not rewired(linear):
        if type(linear) is nn.Linear:
            return weight.to(dtype).contiguous()
        if weight.dtype == torch.float8_e4m3fn and "weight_scale_inv" in linear._parameters:
            return dequantize(weight, linear.weight_scale_inv, linear.block_size, dtype)
    # Adapters, offloading and other quantizers show their matrix by what they make of the identity.
    return linear(torch.eye(linear.in_features, dtype=dtype, device=device)).T.contiguous().to(dtype)


def dequantize(weight: Tensor, scales: Tensor, block: tuple[int, int] | None, dtype: torch.dtype) -> Tensor:
    """One scale for each block, where the last blocks may be partial, or one for the whole matrix."""
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    rows, columns = weight.shape
    matrix = weight.to(dtype, memory_format=torch.contiguous_format)  # exact
    if block is None:
        return matrix.mul_(scales.reshape(1, 1))
    if rows % block[0] or columns % block[1]:
        return matrix.mul_(scales.repeat_interleave(block[0], 0)[:rows].repeat_interleave(block[1], 1)[:, :columns])
    matrix.view(rows // block[0], block[0], -1, block[1]).mul_(scales[:, None, :, None])
    return matrix


def loaded(module: Any) -> AbstractContextManager[Any]:
    """Around a use of its own parameters, which accelerate fetches only for a call of the module."""
    if "_hf_hook" not in module.__dict__:
        return nullcontext()
    from accelerate.utils import align_module_device

    return align_module_device(module)
