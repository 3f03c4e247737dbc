"""What goes before and after a vendor's attention kernel, in torch. A subclass has each as one Triton launch.

Vendors follow a slot out of the cache, take only some widths and head counts, and want the query in one piece. Each has
its own base for the LSE, and its own result for an empty row.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mla_dispatch.arithmetic import round_up
from mla_dispatch.formats.base import VECTOR_BYTES
from mla_dispatch.ops.attend import AttendArgs
from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.glue import Glue, compact


class Packed(NamedTuple):
    q: Tensor
    sink: Tensor | None
    slots: Tensor  # the valid ones, then -1
    near_slots: Tensor | None
    counts: Tensor  # of valid slots in both lists
    lengths: Tensor
    near_lengths: Tensor
    rest: Tensor | None  # the slots past the last whole tile
    both: Tensor | None  # `near_slots` and `slots`, if they are joined


class Outcome(NamedTuple):
    """What a vendor gave for the padded heads, and what is left to apply to it. All of it is dense."""

    out: Tensor
    lse: Tensor | None = None  # infinite or below -1e29 for an empty row
    log_base: float = math.e
    counts: Tensor | None = None  # if the vendor leaves an empty row undefined
    sink: Tensor | None = None


class Packer:
    """`tile`: only whole tiles of slots stay in the list. `never_empty`: a token with no slot gets slot 0.
    `joined`: the window's list comes first in one table, and `lengths` counts all its columns too."""

    def __init__(self, latent_dim: int, tile: int = 1, never_empty: bool = False, joined: bool = False) -> None:
        self.latent_dim, self.tile, self.never_empty, self.joined = latent_dim, tile, never_empty, joined

    def pack(self, args: AttendArgs, heads: int, width: int, near_width: int = 0) -> Packed:
        q, sink, empty, tokens = args.q, args.sink, args.slots.new_empty, args.q.shape[0]
        if heads != q.shape[1] and sink is not None:
            sink = sink.new_empty(heads)
        if heads != q.shape[1] or args.q_rope is not None or not q.is_contiguous():
            q = q.new_empty((tokens, heads, q.shape[2] + (0 if args.q_rope is None else args.q_rope.shape[2])))
        near = both = None
        if self.joined and args.window_slots is not None:
            both = empty((tokens, near_width + width))
            near, slots = both.split([near_width, width], 1)
        else:
            slots = empty((tokens, width))
            near = None if args.window_slots is None else empty((tokens, near_width))
        counts, lengths, near_lengths = empty((3, round_up(tokens, VECTOR_BYTES // 4)))[:, :tokens]
        rest = empty((tokens, self.tile)) if self.tile > 1 else None
        packed = Packed(q, sink, slots, near, counts, lengths, near_lengths, rest, both)
        self._fill(args, packed)
        return packed

    def finish(self, args: AttendArgs, outcome: Outcome) -> tuple[Tensor, Tensor | None]:
        given, (tokens, heads, _) = outcome.out, args.q.shape
        padded = given.shape[1] != heads
        if not (padded or args.want_lse or outcome.counts is not None or outcome.sink is not None):
            return given, None
        out = args.out
        if out is None:
            out = given.new_empty((tokens, heads, given.shape[2])) if padded else given
        lse = given.new_empty((tokens, heads), dtype=torch.float32) if args.want_lse else None
        self._mend(outcome, out, lse)
        return out, lse

    @torch.no_grad()
    def _fill(self, args: AttendArgs, packed: Packed) -> None:
        missing = packed.q.shape[1] - args.q.shape[1]
        if packed.q is not args.q:
            whole = args.q if args.q_rope is None else torch.cat([args.q, args.q_rope], 2)
            packed.q.copy_(pad(whole, (0, 0, 0, missing)))
        if missing and packed.sink is not None and args.sink is not None:
            packed.sink.copy_(pad(args.sink, (0, missing)))
        packed.lengths.copy_(_pack_list(args.kv, args.slots, packed.slots))
        first, first_lengths = packed.slots, packed.lengths
        packed.near_lengths.zero_()
        if args.window_kv is not None and args.window_slots is not None and packed.near_slots is not None:
            first, first_lengths = packed.near_slots, packed.near_lengths
            first_lengths.copy_(_pack_list(args.window_kv, args.window_slots, first))
        packed.counts.copy_(packed.lengths + packed.near_lengths)
        if packed.rest is not None:
            packed.lengths.sub_(packed.lengths % self.tile)
            columns, ends = torch.arange(packed.slots.shape[1], device=first.device), packed.lengths[:, None]
            packed.rest.copy_(pad(packed.slots, (0, self.tile), value=-1).gather(1, ends + columns[: self.tile]))
            packed.slots.masked_fill_(columns >= ends, -1)
        if self.never_empty:
            first[:, 0].masked_fill_(packed.counts == 0, 0)
            first_lengths.masked_fill_(packed.counts == 0, 1)
        if packed.both is not None:
            packed.lengths.add_(first.shape[1])

    @torch.inference_mode()  # `out` may be an inference tensor
    def _mend(self, outcome: Outcome, out: Tensor, lse: Tensor | None) -> None:
        heads = out.shape[1]
        log = out.new_zeros(out.shape[:2], dtype=torch.float32)
        if outcome.lse is not None:
            log = outcome.lse[:, :heads] * math.log(outcome.log_base)
            log.masked_fill_(log < -1e29, -torch.inf)
        if outcome.counts is not None:
            log.masked_fill_(outcome.counts[:, None] == 0, -torch.inf)
        merged, log = Glue().merge([outcome.out[:, :heads]], [log], outcome.sink)
        out.copy_(merged)
        if lse is not None:
            lse.copy_(log)


def packer_for(binding: Binding, tile: int = 1, never_empty: bool = False, joined: bool = False) -> Packer:
    if not binding.use_triton:
        return Packer(binding.problem.spec.kv_lora_rank, tile, never_empty, joined)
    from mla_dispatch.backends.triton_twins import TritonPacker

    return TritonPacker(binding.device, binding.problem.spec.kv_lora_rank, tile, never_empty, joined)


def _pack_list(kv: Tensor, given: Tensor, out: Tensor) -> Tensor:
    valid = (given >= 0) & (given < kv.shape[0] * kv.shape[1])
    out.copy_(pad(compact(given, valid), (0, out.shape[1] - given.shape[1]), value=-1))
    return valid.sum(1)
