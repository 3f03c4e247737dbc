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


def in_blocks(kernel: Attend, most_tokens: int, most_heads: int) -> Attend:
    """Lifts a kernel's limits on tokens and heads. It gets pieces of the query with their strides."""

    def run(args: AttendArgs) -> tuple[Tensor, Tensor | None]:
        q, out, want_lse = args.q, args.out, args.want_lse
        tokens, heads = q.shape[:2]
        if tokens <= most_tokens and heads <= most_heads:
            return kernel(args)
        lse = q.new_empty((tokens, heads), dtype=torch.float32) if want_lse else None
        for rows in pieces(0, tokens, most_tokens):
            for group in pieces(0, heads, most_heads):
                part, part_lse = kernel(_piece(args, rows, group))
                if out is None:
                    out = part.new_empty((tokens, heads, part.shape[2]))
                out[rows, group] = part
                if lse is not None and part_lse is not None:
                    lse[rows, group] = part_lse
        assert out is not None
        return out, lse

    return run


def _piece(args: AttendArgs, tokens: slice, heads: slice) -> AttendArgs:
    return replace(
        args,
        q=args.q[tokens, heads],
        slots=args.slots[tokens],
        out=None,
        q_rope=None if args.q_rope is None else args.q_rope[tokens, heads],
        sink=None if args.sink is None else args.sink[heads],
        window_slots=None if args.window_slots is None else args.window_slots[tokens],
    )
