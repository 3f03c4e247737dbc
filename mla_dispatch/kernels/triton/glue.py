"""Each step of `Glue` as one launch."""

import functools
from collections.abc import Callable, Hashable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.kernels.triton import glue_picks, glue_slots, host
from mla_dispatch.kernels.triton.common import await_inputs
from mla_dispatch.kernels.triton.launch import Launch, Program, load, program
from mla_dispatch.kernels.triton.numerics import INFINITY, to_bf16
from mla_dispatch.kernels.variant import Variant
from mla_dispatch.ops.glue import Glue
from mla_dispatch.picking import Visibility
from mla_dispatch.probing.environment import Gpu
from mla_dispatch.problem import Problem

PARTS = tl.constexpr(16)  # torch merges more than these
VALUES = tl.constexpr(512)
PART_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
MOST_KEYS = 1 << 16  # of all ranks for one token; torch sorts more
MAXIMA_BLOCKS = 1024


@triton.jit
def merge_parts(
    outs: tl.tuple,
    lses: tl.tuple,
    parts: tl.tensor,
    sink: tl.tensor,
    has_sink: tl.tensor,
    heads: tl.tensor,
    width: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    SM: tl.constexpr,
) -> None:
    """One block for each token and head along x, and each VALUES along y."""
    await_inputs(SM)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * VALUES + tl.arange(0, VALUES)
    logs, peak = (), tl.full([], -INFINITY, tl.float32)
    for part in tl.static_range(PARTS):
        given = tl.load(lses[part] + row, part < parts, -INFINITY)
        logs += (tl.where(given == INFINITY, -INFINITY, given),)  # type: ignore[assignment]
        peak = tl.maximum(peak, logs[part])
    base, total, result = tl.where(peak == -INFINITY, 0.0, peak), 0.0, tl.zeros([VALUES], tl.float32)
    for part in tl.static_range(PARTS):
        values = tl.load(outs[part] + row * width + columns, columns < tl.where(logs[part] == -INFINITY, 0, width), 0.0)
        share = tl.exp(logs[part] - base)
        total, result = total + share, result + share * values.to(tl.float32)
    whole = total
    if has_sink:
        whole += tl.exp(tl.load(sink + row % heads) - base)
    result *= tl.where(total == 0, 0.0, 1 / whole)
    if out.dtype.element_ty == tl.bfloat16:
        result = to_bf16(result, SM)
    tl.store(out + row * width + columns, result, columns < width)
    tl.store(lse + row, base + tl.log(total), tl.program_id(1) == 0)


def merge_program(dtype: torch.dtype) -> Program:
    outs, lses = (",".join([name] * PARTS.value) for name in (f"*{PART_TYPES[dtype]}", "*fp32"))
    rest = f"parts:i32 sink:*fp32 has_sink:i32 heads:i32 width:i32 out:*{PART_TYPES[dtype]} lse:*fp32"
    return program(merge_parts, f"outs:{outs} lses:{lses} {rest}")


def variants(gpu: Gpu) -> list[Variant]:
    of_slots = glue_slots.TOKEN_MAP, glue_slots.NEW_SLOTS, glue_slots.SLOTS_AT, glue_slots.RECENT, glue_slots.COPY_SLOTS
    of_picks = glue_picks.CANDIDATE_SLOTS, glue_picks.RANK_KEYS
    shaped = glue_picks.block_maxima_program(8), glue_picks.keep_best_program(8, 2048), merge_program(torch.bfloat16)
    return [Variant(found) for found in (*of_slots, *of_picks, *shaped)]


class TritonGlue(Glue):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._token_map, self._new_slots = load(glue_slots.TOKEN_MAP, device), load(glue_slots.NEW_SLOTS, device)
        self._slots_at, self._recent = load(glue_slots.SLOTS_AT, device), load(glue_slots.RECENT, device)
        self._copy_slots, self._rank_keys = load(glue_slots.COPY_SLOTS, device), load(glue_picks.RANK_KEYS, device)
        self._candidate_slots = load(glue_picks.CANDIDATE_SLOTS, device)

    def token_map(self, query_lens: Tensor, tokens: int) -> Tensor:
        out = torch.empty((2, tokens), dtype=torch.int32, device=query_lens.device)
        if tokens:
            lengths = {"lengths": host.integers(query_lens), "step": query_lens.stride(0), "requests": len(query_lens)}
            self._token_map(ceil_div(tokens, glue_slots.TOKENS.value), 1, tokens=tokens, out=out, **lengths)
        return out

    def new_slots(self, batch: Batch, storage: Visibility, page_size: int, out: Tensor) -> None:
        if tokens := out.shape[0]:
            rows = {"batch": host.batch_view(batch), "storage": storage, "page_size": page_size, "out": out}
            self._new_slots(ceil_div(tokens, glue_slots.TOKENS.value), 1, tokens=tokens, **rows)

    def slots_at(
        self, positions: Tensor, batch: Batch, ratio: int, share: Visibility, page_size: int, out: Tensor
    ) -> None:
        rows = {"batch": host.batch_view(batch), "storage": share, "page_size": page_size}
        _by_columns(self._slots_at, out, positions=host.integers(positions), ratio=ratio, **rows)

    def recent(self, batch: Batch, storage: Visibility, page_size: int, out: Tensor) -> None:
        _by_columns(self._recent, out, batch=host.batch_view(batch), storage=storage, page_size=page_size)

    def copy_slots(self, regions: Sequence[tuple[Tensor, int]], source: Tensor, target: Tensor) -> None:
        if not (pairs := source.shape[0]):
            return
        missing = glue_slots.REGIONS.value - len(regions)
        sizes = (*(pages.shape[2] for pages, _ in regions), *[0] * missing)
        self._copy_slots(
            ceil_div(max(sizes), glue_slots.STRIP_BYTES.value),
            len(regions),
            pools=(*(host.pool(pages) for pages, _ in regions), *[host.pool(regions[0][0])] * missing),
            sizes=sizes,
            shares=(*(share for _, share in regions), *[1] * missing),
            source=host.integers(source),
            target=host.integers(target),
            pairs=pairs,
            held=torch.empty(pairs * sum(sizes), dtype=torch.uint8, device=source.device),
        )

    def merge(self, outs: Sequence[Tensor], lses: Sequence[Tensor], sink: Tensor | None) -> tuple[Tensor, Tensor]:
        missing, (heads, width) = PARTS.value - len(outs), outs[0].shape[-2:]
        if missing < 0 or not outs[0].numel():
            return super().merge(outs, lses, sink)
        out, lse = outs[0].new_empty(outs[0].shape), lses[0].new_empty(lses[0].shape)
        _shaped(merge_program, self._device, out.dtype)(
            lse.numel(),
            ceil_div(width, VALUES.value),
            outs=(*(part.contiguous() for part in outs), *[out] * missing),
            lses=(*(part.contiguous() for part in lses), *[lse] * missing),
            parts=len(outs),
            sink=sink,
            has_sink=int(sink is not None),
            heads=heads,
            width=width,
            out=out,
            lse=lse,
        )
        return out, lse

    def block_maxima(self, scores: Tensor, batch: Batch, visibility: Visibility, size: int) -> Tensor:
        tokens, width = scores.shape
        out = scores.new_empty((tokens, ceil_div(width, size)))
        if out.numel():
            _shaped(glue_picks.block_maxima_program, self._device, size)(
                tokens,
                min(ceil_div(width, glue_picks.SCORES.value), ceil_div(MAXIMA_BLOCKS, tokens)),
                scores=scores,
                stride=scores.stride(0),
                width=width,
                batch=host.batch_view(batch),
                visibility=visibility,
                out=out,
            )
        return out

    def candidate_slots(
        self, columns: Tensor, candidates: Tensor, batch: Batch, problem: Problem, out: Tensor, positions: Tensor | None
    ) -> None:
        self._candidate_slots(
            columns.shape[0],
            1,
            picked=columns,
            width=columns.shape[1],
            candidates=candidates,
            blocks=candidates.shape[1],
            size=problem.spec.candidate_block_size,
            batch=host.batch_view(batch),
            visibility=problem.visibility,
            page_size=problem.page_size,
            out=out,
            positions=out if positions is None else positions,
            want_positions=int(positions is not None),
        )

    def rank_keys(self, scores: Tensor, rows: Tensor, storage: Visibility, out: Tensor) -> None:
        given = {"scores": scores, "stride": scores.stride(0), "length": scores.shape[1]}
        _by_columns(self._rank_keys, out, rows=rows, storage=storage, **given)

    def keep_best(self, keys: Tensor, rank: int, out: Tensor) -> None:
        ranks, tokens, width = keys.shape
        if ranks * width > MOST_KEYS:
            return super().keep_best(keys, rank, out)
        launch = _shaped(glue_picks.keep_best_program, self._device, ranks, width)
        return launch(tokens, 1, keys=keys, ranks=ranks, rank=rank, width=width, out=out)


@functools.cache
def _shaped(make: Callable[..., Program], device: torch.device, *shape: Hashable) -> Launch:
    return load(make(*shape), device)


def _by_columns(launch: Launch, out: Tensor, **arguments: object) -> None:
    tokens, width = out.shape
    if tokens and width:
        launch(tokens, ceil_div(width, glue_slots.COLUMNS.value), out=out, width=width, **arguments)
