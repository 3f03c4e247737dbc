"""`Packer` and `Pager`, with one Triton launch for each step."""

import math

import torch
from torch import Tensor

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.backends.packing import Outcome, Packed, Packer
from mla_dispatch.backends.paging import Pager, Query
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.kernels.triton import host
from mla_dispatch.kernels.triton.launch import load
from mla_dispatch.kernels.triton.packing import FINISH, HEADS, PACK
from mla_dispatch.kernels.triton.paging import FILL_ROWS, ROWS, gather_program, quantize_program
from mla_dispatch.ops.attend import AttendArgs
from mla_dispatch.problem import Problem

GATHER_BLOCKS = 1024


class TritonPacker(Packer):
    def __init__(self, device: torch.device, latent_dim: int, tile: int, never_empty: bool, joined: bool) -> None:
        super().__init__(latent_dim, tile, never_empty, joined)
        self._pack, self._finish = load(PACK, device), load(FINISH, device)

    def _fill(self, args: AttendArgs, packed: Packed) -> None:
        (tokens, heads, _), (_, padded, width) = args.q.shape, packed.q.shape
        far = _list(args.kv, args.slots, packed.slots)
        near = (*far[:-1], 0)
        if args.window_kv is not None and args.window_slots is not None and packed.near_slots is not None:
            near = _list(args.window_kv, args.window_slots, packed.near_slots)
        q, q_rope = args.q, args.q if args.q_rope is None else args.q_rope
        self._pack(
            tokens,
            1 if packed.q is q else 1 + ceil_div(padded, HEADS.value),
            far=far,
            near=near,
            tallies=(packed.counts, packed.lengths, packed.near_lengths),
            rest=packed.rest,
            tile=self.tile,
            never_empty=int(self.never_empty),
            joined=int(self.joined),
            q=(q, *q.stride()[:2]),
            q_rope=(q_rope, *q_rope.stride()[:2], self.latent_dim if args.q_rope is None else 0),
            widths=(self.latent_dim, width),
            heads=(heads, padded),
            q_out=packed.q,
            sink=args.sink,
            sink_out=packed.sink,
            pads_sink=int(packed.sink is not args.sink),
        )

    def _mend(self, outcome: Outcome, out: Tensor, lse: Tensor | None) -> None:
        given, counts, sink = outcome.out, outcome.counts, outcome.sink
        tokens, heads, _ = out.shape
        self._finish(
            tokens,
            ceil_div(heads, HEADS.value),
            given=given,
            given_lse=(outcome.lse, 0.0 if outcome.lse is None else math.log(outcome.log_base)),
            counts=(counts, int(counts is not None)),
            sink=(sink, int(sink is not None)),
            heads=(heads, given.shape[1]),
            rewrites=int(out is not given or sink is not None),
            out=out,
            lse=(lse, int(lse is not None)),
        )


def _list(kv: Tensor, given: Tensor, out: Tensor) -> tuple[object, ...]:
    return given, given.shape[1], kv.shape[0] * kv.shape[1], out, out.stride(0), out.shape[1]


class TritonPager(Pager):
    def __init__(self, problem: Problem, device: torch.device) -> None:
        super().__init__(problem)
        self._quantizers = [load(quantize_program(problem, e4m3), device) for e4m3 in (False, True)]
        self._rows, self._gather = load(FILL_ROWS, device), load(gather_program(problem), device)

    def quantize(self, q: Tensor, weights: Tensor, heads: int) -> tuple[Query, Tensor]:
        (tokens, given, _), e4m3 = q.shape, q.dtype == torch.float8_e4m3fn
        if e4m3 and given == heads and not self.fp4:
            return (q, None), weights
        dtype = torch.int8 if self.fp4 else torch.float8_e4m3fn
        values = q.new_empty((tokens, heads, self.problem.index_layout.key_bytes), dtype=dtype)
        gains = weights.new_empty((tokens, heads))
        scales = torch.empty_like(gains, dtype=torch.int32) if self.fp4 else None
        results = {"values_out": values, "scales_out": scales, "weights_out": gains}
        blocks = ceil_div(tokens * heads, ROWS.value)
        self._quantizers[e4m3](blocks, 1, q=q, weights=weights, tokens=tokens, heads=given, padded=heads, **results)
        return (values, scales), gains

    def _fill_rows(
        self, batch: Batch, tokens: slice, least: int, lengths: Tensor, table: Tensor | None, requests: Tensor
    ) -> None:
        self._rows(
            len(lengths),
            1,
            batch=host.batch_view(batch),
            visibility=self.problem.visibility,
            page_size=self.problem.index_layout.page_size,
            first=tokens.start,
            rows=len(requests),
            per_row=lengths.shape[1],
            least=least,
            lengths=lengths,
            requests=requests,
            table=table,
            copies=int(table is not None),
        )

    def _fill_gathered(
        self, index: Tensor, batch: Batch, request: int, tokens: slice, keys: Tensor, scales: Tensor, bounds: Tensor
    ) -> None:
        self._gather(
            min(batch.block_table.shape[1], GATHER_BLOCKS),
            1,
            index=index,
            index_stride=index.stride(0),
            num_pages=len(index),
            batch=host.batch_view(batch),
            visibility=self.problem.visibility,
            request=request,
            first=tokens.start,
            tokens=bounds.shape[1],
            keys=keys,
            scales=scales,
            starts=bounds[0],
            ends=bounds[1],
        )
