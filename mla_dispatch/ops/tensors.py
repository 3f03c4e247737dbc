"""Lays tensors out as kernels want them, and results as callers do."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mla_dispatch.formats.base import VECTOR_BYTES
from mla_dispatch.inputs.arguments import expect_out

BF16 = (torch.bfloat16,)
FP32 = (torch.float32,)
INT32 = (torch.int32,)

Result = tuple[tuple[int, ...], torch.dtype]  # the shape and dtype of something that an op returns
Outs = Tensor | tuple[Tensor | None, ...] | None  # a lone tensor is for the first result


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.data_ptr() % VECTOR_BYTES


def dense(tensor: Tensor) -> Tensor:
    return tensor if is_dense(tensor) else tensor.detach().clone(memory_format=torch.contiguous_format)


def dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() or tensor.stride(-1) == 1 else tensor.contiguous()


def aligned_rows(tensor: Tensor) -> Tensor:
    """[T, heads, n], with any strides that keep each row dense and aligned."""
    step, (token, head, element) = VECTOR_BYTES // tensor.element_size(), tensor.stride()
    fits = element == 1 and not (token % step or head % step or tensor.data_ptr() % VECTOR_BYTES)
    return tensor if fits else dense(tensor)


def if_dense(out: Tensor | None) -> Tensor | None:
    return out if out is not None and is_dense(out) else None


def target(out: Tensor | None, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Where a kernel writes int32 results: in `out`, if it can."""
    if out is not None and is_dense(expect_out("out", out, shape, INT32, device)):
        return out
    return torch.empty(shape, dtype=torch.int32, device=device)


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None or result is out:
        return result
    with torch.inference_mode():  # as a kernel would write it, be it an inference tensor or one that requires grad
        out.copy_(result)
    return out


def one_for_each(out: Outs, results: int) -> Sequence[Any]:
    """What is left of a wrong `out` is refused as the first."""
    if results > 1 and isinstance(out, tuple | list) and len(out) == results:
        return out
    return (out, None, None)[:results]


def delivered(results: Sequence[Tensor | None], outs: Sequence[Tensor | None]) -> Tensor | tuple[Tensor, ...]:
    if len(outs) == 1 and results[0] is not None:
        return deliver(results[0], outs[0])
    return tuple(map(deliver, [result for result in results if result is not None], outs))
