"""Lays tensors out as kernels want them, and results as callers do."""

import torch
from torch import Tensor

from mla_dispatch.formats.base import VECTOR_BYTES

BF16 = (torch.bfloat16,)
FP32 = (torch.float32,)
INT32 = (torch.int32,)

Result = tuple[tuple[int, ...], torch.dtype]  # the shape and dtype of something that an op returns


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.data_ptr() % VECTOR_BYTES


def dense(tensor: Tensor) -> Tensor:
    return tensor if is_dense(tensor) else tensor.detach().clone(memory_format=torch.contiguous_format)


def dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() or tensor.stride(-1) == 1 else tensor.contiguous()


def if_dense(out: Tensor | None) -> Tensor | None:
    return out if out is not None and is_dense(out) else None


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None or result is out else out.copy_(result)
