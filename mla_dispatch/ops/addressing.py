"""The arguments of the helpers that work out slots, and of the one that copies them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mla_dispatch.errors import InputError
from mla_dispatch.inputs.arguments import expect, expect_rows, refuse
from mla_dispatch.inputs.batch import Batch, expect_batch
from mla_dispatch.inputs.cache import Cache
from mla_dispatch.ops import values
from mla_dispatch.ops.tensors import dense, target
from mla_dispatch.ops.write import SLOT_DTYPES
from mla_dispatch.picking import EVERY_TOKEN, Visibility
from mla_dispatch.problem import LIMITS, Problem


@dataclass(slots=True)
class SlotArgs:
    """Of `new_slots`, `slots_at` and `recent`."""

    batch: Batch
    ratio: int  # tokens for each row of the cache
    share: Visibility  # the tokens that this rank holds
    page_size: int
    out: Tensor
    positions: Tensor | None = None

    @property
    def storage(self) -> Visibility:
        return Visibility.every(self.ratio) if self.share == EVERY_TOKEN else self.share

    def check_values(self, problem: Problem) -> None:
        values.check_lengths(problem, self.batch)
        if self.positions is not None:
            count = self.batch.seq_lens[self.batch.requests()][:, None].clamp(min=0) // self.ratio
            outside = (self.positions < -1) | (self.positions >= count)
            values.refuse_any("positions", self.positions, outside, "outside its request; use -1 for none")


@dataclass(slots=True)
class CopyArgs:
    regions: list[tuple[Tensor, int]]
    source: Tensor
    target: Tensor

    def check_values(self, problem: Problem) -> None:
        pages, share = self.regions[0]
        values.check_slots("source", self.source // share, pages)
        values.check_slots("target", self.target // share, pages)
        values.check_distinct("target", self.target.where(self.source >= 0, -1))


def new_slots_arguments(
    problem: Problem, device: torch.device, batch: Batch, ratio: int | None, page_size: int | None, out: Tensor | None
) -> SlotArgs:
    tokens = expect_batch(problem, batch, device, own_pages=False)
    return SlotArgs(batch, *_pool(problem, ratio, page_size), target(out, (tokens,), device))


def slots_at_arguments(
    problem: Problem, device: torch.device, positions: Tensor, batch: Batch, out: Tensor | None
) -> SlotArgs:
    tokens = expect_batch(problem, batch, device)
    if not isinstance(positions, Tensor) or positions.dim() != 2:
        refuse("positions", positions, (tokens, "width"), SLOT_DTYPES, device)
    shape = tokens, positions.shape[1]
    positions = dense(expect("positions", positions, shape, SLOT_DTYPES, device))
    return SlotArgs(batch, *_pool(problem, None, None), target(out, shape, device), positions)


def recent_arguments(
    problem: Problem,
    device: torch.device,
    batch: Batch,
    n: int | None,
    ratio: int | None,
    page_size: int | None,
    out: Tensor | None,
) -> SlotArgs:
    if problem.share != EVERY_TOKEN:
        raise InputError("recent does not serve shard='context', which does not shard windows; use a plan without it")
    tokens = expect_batch(problem, batch, device, own_pages=False)
    if n is not None:
        _require_count("n", n, LIMITS["max_context"])
    pool = _pool(problem, 1 if ratio is None and n else ratio, page_size)
    return SlotArgs(batch, *pool, target(out, (tokens, recent_width(problem, batch, n, ratio, page_size)), device))


def recent_width(problem: Problem, batch: Batch, n: int | None, ratio: int | None, page_size: int | None) -> int:
    spanned = batch.block_table.shape[1] * (page_size or problem.page_size)
    return n or min(spanned, problem.max_context // (ratio or problem.tokens_per_row))


def copy_arguments(problem: Problem, device: torch.device, cache: Cache, source: Tensor, to: Tensor) -> CopyArgs:
    expect("target", to, (expect_rows("source", source, (), SLOT_DTYPES, device),), SLOT_DTYPES, device)
    regions = []
    if cache.kv is not None:
        regions += [(region, 1) for region in problem.kv_layout.regions(cache.kv.view(torch.uint8))]
    if cache.index is not None:
        regions += [(region, problem.tokens_per_key) for region in problem.index_layout.regions(cache.keys(problem))]
    return CopyArgs(regions, dense(source), dense(to))


def _pool(problem: Problem, ratio: int | None, page_size: int | None) -> tuple[int, Visibility, int]:
    """The ratio, share and page size of a cache that the caller describes by how it differs from the plan's."""
    if ratio is not None:
        _require_count("ratio", ratio, LIMITS["index_ratio"])
        if ratio > 1 and problem.share != EVERY_TOKEN:
            raise InputError("ratio must be 1 under shard='context', which does not shard compressed entries")
    if page_size is not None:
        _require_count("page_size", page_size, LIMITS["page_size"])
    return ratio or problem.tokens_per_row, problem.share, page_size or problem.page_size


def _require_count(name: str, value: object, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 < value <= most:
        raise InputError(f"{name} must be an integer from 1 to {most:,}, got {value!r}")
