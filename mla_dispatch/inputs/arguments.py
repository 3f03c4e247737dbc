"""Checks on tensor arguments. They run on every call, so the passing path does as little as it can."""

from collections.abc import Sequence
from typing import NoReturn

import torch

from mla_dispatch.errors import InputError
from mla_dispatch.problem import Problem

Shape = Sequence[int | str]  # a string names a dimension of any size
STRIDED = torch.strided


def refuse(name: str, value: object, shape: Shape, dtypes: Sequence[torch.dtype], device: object) -> NoReturn:
    kinds = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
    expected = f"{name} must be a tensor of shape [{', '.join(map(str, shape))}] and dtype {kinds} on {device}"
    if not isinstance(value, torch.Tensor):
        raise InputError(f"{expected}, got {type(value).__name__}")
    if value.layout != STRIDED:
        raise InputError(f"{expected}, got one with the layout {value.layout}; make it dense")
    dtype = str(value.dtype).removeprefix("torch.")
    raise InputError(f"{expected}, got {list(value.shape)} {dtype} on {value.device}")


def expect(
    name: str, value: object, shape: tuple[int, ...], dtypes: Sequence[torch.dtype], device: torch.device
) -> torch.Tensor:
    if (
        isinstance(value, torch.Tensor)
        and value.layout == STRIDED
        and value.shape == shape
        and value.dtype in dtypes
        and value.device == device
    ):
        return value
    refuse(name, value, shape, dtypes, device)


def expect_out(
    name: str, value: object, shape: tuple[int, ...], dtypes: Sequence[torch.dtype], device: torch.device
) -> torch.Tensor:
    """As `expect`, for a tensor that is to be written."""
    out = expect(name, value, shape, dtypes, device)
    if not out.is_contiguous():
        reach = 1
        for stride, size in sorted(
            (stride, size) for stride, size in zip(out.stride(), shape, strict=True) if size > 1
        ):
            if stride < reach:
                raise InputError(
                    f"{name} has elements that share memory, as an expanded tensor does; allocate it whole"
                )
            reach += stride * (size - 1)
    return out


def expect_rows(
    name: str, value: object, row: tuple[int, ...], dtypes: Sequence[torch.dtype], device: torch.device
) -> int:
    """As `expect`, with any number of tokens first. Returns that number."""
    if isinstance(value, torch.Tensor) and value.layout == STRIDED:
        shape = value.shape
        if shape and tuple(shape)[1:] == row and value.dtype in dtypes and value.device == device:
            return shape[0]
    refuse(name, value, ("tokens", *row), dtypes, device)


def within_plan(problem: Problem, name: str, tokens: int) -> int:
    if tokens > problem.max_tokens:
        raise InputError(
            f"{name} has {tokens} tokens, and the plan was made for max_tokens={problem.max_tokens}; "
            "split the batch, or plan for more"
        )
    return tokens
