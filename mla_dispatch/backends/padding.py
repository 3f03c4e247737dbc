"""Brings arguments to the few shapes that vendor kernels take, and their results back."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from mla_dispatch.arithmetic import pieces
from mla_dispatch.ops.attend import Attend, AttendArgs
from mla_dispatch.ops.binding import Binding


def vendor_module(binding: Binding, submodule: str = "") -> Any:
    assert binding.library is not None
    return import_module(binding.library.module + submodule)


def padded_heads(heads: int, sizes: Sequence[int]) -> int:
    """The least of `sizes` that holds them, or the largest."""
    return next((size for size in sizes if size >= heads), sizes[-1])


def pad_heads(tensor: Tensor, sizes: Sequence[int]) -> Tensor:
    """[T, heads, ...] with zero heads added, up to the least of `sizes` that holds them."""
    missing = padded_heads(tensor.shape[1], sizes) - tensor.shape[1]
    if not missing:
        return tensor
    plain = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    return torch.nn.functional.pad(plain, (0, 0) * (tensor.dim() - 2) + (0, missing)).view(tensor.dtype)


def in_blocks(kernel: Attend, most_tokens: int, most_heads: int) -> Attend:
    """Lifts a kernel's limits on tokens and heads. The kernel may return views of its padded results."""

    def run(args: AttendArgs) -> tuple[Tensor, Tensor | None]:
        q, slots, out, want_lse = args.q, args.slots, args.out, args.want_lse
        tokens, heads = q.shape[:2]
        if tokens <= most_tokens and heads <= most_heads:
            result, lse = kernel(args)
            if out is None:
                result = result.contiguous()
            return result, None if lse is None else lse.contiguous()
        lse = q.new_empty((tokens, heads), dtype=torch.float32) if want_lse else None
        for rows in pieces(0, tokens, most_tokens):
            for group in pieces(0, heads, most_heads):
                part, part_lse = kernel(replace(args, q=q[rows, group].contiguous(), slots=slots[rows], out=None))
                if out is None:
                    out = part.new_empty((tokens, heads, part.shape[2]))
                out[rows, group] = part
                if lse is not None and part_lse is not None:
                    lse[rows, group] = part_lse
        assert out is not None
        return out, lse

    return run
