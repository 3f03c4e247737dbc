"""What goes before and after a vendor's attention kernel: in one Triton launch each, or else in torch.

FlashMLA skips exactly -1, and follows any other slot out of the cache, so its slots are cleaned.

FlashInfer takes a row's valid slots first, and their count, so its slots are packed. Two more things are mended:

- Its packed kernel (`guard`) loads slot 0 in place of each missing entry and multiplies it by zero, so a NaN there
  reaches every short row. That slot's NaN bytes are zeroed for the length of the call. A written row has none.
- trtllm-gen cannot take an empty row, so it is given slot 0 and its result is thrown away.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.ops.binding import Binding


class Packed(NamedTuple):
    slots: Tensor
    counts: Tensor
    lengths: Tensor  # the counts, as the kernel can take them
    saved: Tensor  # slot 0's bytes, to be put back


def _capacity(kv: Tensor) -> int:
    return kv.shape[0] * kv.shape[1]


def slot_cleaner(binding: Binding, width: int) -> Callable[[Tensor, Tensor], Tensor]:
    """(kv, slots) -> rows of `width` in which whatever is not in the cache is -1."""
    topk = binding.problem.spec.topk

    def in_torch(kv: Tensor, slots: Tensor) -> Tensor:
        slots = slots.masked_fill(slots >= _capacity(kv), -1).clamp_(min=-1)
        return slots if width == topk else torch.nn.functional.pad(slots, (0, width - topk), value=-1)

    if not binding.use_triton:
        return in_torch
    from mla_dispatch.kernels.triton import launch
    from mla_dispatch.kernels.triton import slots as kernels

    clean, blocks = (
        launch.load(kernels.clean_program(topk, width), binding.device),
        ceil_div(width, kernels.BLOCK.value),
    )

    def in_triton(kv: Tensor, slots: Tensor) -> Tensor:
        out = slots.new_empty((len(slots), width))
        clean(len(slots), blocks, given=slots, out=out, capacity=_capacity(kv))
        return out

    return in_triton


class Packer:
    def __init__(self, binding: Binding, width: int, guard: bool) -> None:
        self._width = width
        self._guard = guard
        self._layout = binding.problem.kv_layout

    def pack(self, kv: Tensor, slots: Tensor) -> Packed:
        valid = (slots >= 0) & (slots < _capacity(kv))
        counts = valid.sum(1, dtype=torch.int32)
        in_order = slots.where(valid, -1).gather(1, (~valid).argsort(dim=1, stable=True))
        packed = torch.nn.functional.pad(in_order, (0, self._width - slots.shape[1]), value=-1)
        row, scales = kv[0, 0, : self._layout.rope_offset], self._layout.latent_dim
        if not self._guard:
            packed[:, 0].clamp_(min=0)
            return Packed(packed, counts, counts.clamp(min=1), row)
        saved = row.clone()
        for part in (row[:scales], row[scales + 3 :: 4]):  # e4m3 values, and the top byte of each scale
            part.masked_fill_(part & 0x7F == 0x7F, 0)
        return Packed(packed, counts, counts, saved)

    def finish(self, kv: Tensor, packed: Packed, out: Tensor, lse: Tensor | None) -> None:
        """In place: empty rows become zeros and -inf, and the LSE goes from base 2 to base e."""
        empty = (packed.counts == 0)[:, None]
        out.masked_fill_(empty[..., None], 0)
        if lse is not None:
            lse.mul_(math.log(2)).masked_fill_(empty, -torch.inf)
        if self._guard:
            kv[0, 0, : len(packed.saved)] = packed.saved


class TritonPacker(Packer):
    def __init__(self, binding: Binding, width: int, guard: bool) -> None:
        from mla_dispatch.kernels.triton import launch
        from mla_dispatch.kernels.triton import slots as kernels

        super().__init__(binding, width, guard)
        self._pack = launch.load(kernels.pack_program(binding.problem.spec.topk, width, guard), binding.device)
        self._finish = launch.load(kernels.finish_program(guard), binding.device)
        self._saved = binding.workspace.hold("slot 0", kernels.BLOCK.value)

    def pack(self, kv: Tensor, slots: Tensor) -> Packed:
        tokens = len(slots)
        packed, counts, lengths = (slots.new_empty(shape) for shape in ((tokens, self._width), tokens, tokens))
        results = {"out": packed, "counts": counts, "lengths": lengths, "saved": self._saved}
        self._pack(tokens, 1, given=slots, first_row=kv, capacity=_capacity(kv), **results)
        return Packed(packed, counts, lengths, self._saved)

    def finish(self, kv: Tensor, packed: Packed, out: Tensor, lse: Tensor | None) -> None:
        tokens, heads, _ = out.shape
        lse, lse_heads = (self._saved.view(torch.float32), 0) if lse is None else (lse, heads)
        results = {"out": out, "lse": lse, "heads": heads, "lse_heads": lse_heads}
        self._finish(tokens, 1, counts=packed.counts, first_row=kv, saved=packed.saved, **results)
