"""What goes before and after a FlashInfer kernel, in torch. kernels/triton/slots.py does each in one launch.

Its kernels take a row's valid slots first, and their count. Neither meets our contract for what follows:

- The packed kernel (`guard`) loads slot 0 in place of each missing entry and multiplies it by zero, so a NaN there
  reaches every short row. That slot's NaN bytes are zeroed for the length of the call. A written row has none.
- trtllm-gen cannot take an empty row, so it is given slot 0 and its result is thrown away.
"""

import math

import torch
from torch import Tensor

LATENT_BYTES = 512
SCALE_BYTES = 16


def pack(kv: Tensor, slots: Tensor, width: int, guard: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Rows of `width` with the valid slots first, their counts, the kernel's lengths, and what `finish` restores."""
    valid = (slots >= 0) & (slots < kv.shape[0] * kv.shape[1])
    counts = valid.sum(1, dtype=torch.int32)
    in_order = slots.where(valid, -1).gather(1, (~valid).argsort(dim=1, stable=True))
    packed = torch.nn.functional.pad(in_order, (0, width - slots.shape[1]), value=-1)
    row = kv[0, 0, : LATENT_BYTES + SCALE_BYTES]
    if not guard:
        packed[:, 0].clamp_(min=0)
        return packed, counts, counts.clamp(min=1), row
    saved = row.clone()
    for part in (row[:LATENT_BYTES], row[LATENT_BYTES + 3 :: 4]):  # e4m3 values, and the top byte of each scale
        part.masked_fill_(part & 0x7F == 0x7F, 0)
    return packed, counts, counts, saved


def finish(kv: Tensor, out: Tensor, lse: Tensor | None, counts: Tensor, saved: Tensor, guard: bool) -> None:
    """In place: empty rows become zeros and -inf, and the LSE goes from base 2 to base e."""
    empty = (counts == 0)[:, None]
    out.masked_fill_(empty[..., None], 0)
    if lse is not None:
        lse.mul_(math.log(2)).masked_fill_(empty, -torch.inf)
    if guard:
        kv[0, 0, : len(saved)] = saved
