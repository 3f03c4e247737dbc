"""Prepares selected slots for vendor kernels, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit
def _load_slots(row_ptr, columns, capacity, TOPK: tl.constexpr):  # type: ignore[no-untyped-def]
    slots = tl.load(row_ptr + columns, mask=columns < TOPK, other=-1)
    return slots, (slots >= 0) & (slots < capacity)


@triton.jit(do_not_specialize=["capacity"])
def clean_kernel(slots_ptr, out_ptr, capacity, TOPK: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slots, valid = _load_slots(slots_ptr + row * TOPK, columns, capacity, TOPK)
    tl.store(out_ptr + row * WIDTH + columns, tl.where(valid, slots, -1), mask=columns < WIDTH)


def clean_slots(slots: Tensor, capacity: int, width: int) -> Tensor:
    """Rows of `width` in which whatever is not one of the cache's `capacity` slots is -1."""
    tokens, topk = slots.shape
    out = slots.new_empty((tokens, width))
    clean_kernel[tokens, triton.cdiv(width, BLOCK)](slots, out, capacity, topk, width, BLOCK)
    return out
