"""What several kernels do alike: start, find what a token sees, and find where a row lies."""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from mla_dispatch.inputs import cache
from mla_dispatch.kernels.triton import launch
from mla_dispatch.kernels.triton.host import BatchView, Integers, Pool
from mla_dispatch.picking import Visibility

FIRST_SM_WITH_OVERLAP = tl.constexpr(launch.FIRST_SM_WITH_OVERLAP)
MAX_SLOTS = tl.constexpr(cache.MAX_SLOTS)
MOST_TOKENS = tl.constexpr(1 << 30)  # far past any table, and small enough to add to


def _interpreted_range(start: Any, stop: Any, step: Any = 1, num_stages: int | None = None) -> Iterator[Any]:
    while start < stop:
        yield start
        start = start + step


# For bounds known only at run time, which the interpreter's own `range` cannot read under NumPy 2.4.
dynamic_range = _interpreted_range if triton.knobs.runtime.interpret else tl.range


@triton.jit
def await_inputs(SM: tl.constexpr) -> None:
    """Every kernel starts with this: it is launched while the one before it may still be running."""
    if SM >= FIRST_SM_WITH_OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def await_inputs_only(SM: tl.constexpr) -> None:
    """Or with this, before a vendor's kernel, which may read before it waits and so must not start early."""
    if SM >= FIRST_SM_WITH_OVERLAP:
        gdc_wait()


@triton.jit
def compacted(kept: tl.tensor, columns: tl.tensor, before: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Places in a row of `width`, from the front for those kept and from the back for the others, and the new count."""
    rank = before + tl.cumsum(kept.to(tl.int32), 0)
    return tl.where(kept, rank - 1, width - 1 - (columns - rank)), tl.max(rank)


@triton.jit
def load_integers(tensor: Integers, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """As int32, saturating, with -1 for every negative value and where masked."""
    words = tensor.start.to(tl.pointer_type(tl.int32)) + at.to(tl.int64) * tensor.words
    low, high = tl.load(words, mask, -1), tl.load(words + 1, mask & (tensor.words == 2), 0)
    negative = tl.where(tensor.words == 2, (high < 0) | ~mask, low < 0)
    return tl.where(negative, -1, tl.where((high > 0) | (low < 0), MAX_SLOTS, low))


@triton.jit
def locate(batch: BatchView, token: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A token's request, and how many of that request's new tokens follow it."""
    if batch.next_n == 0:
        request = tl.load(batch.token_map + token)
        later = tl.load(batch.token_map + batch.map_stride + token)
    else:
        request = token // batch.next_n
        later = batch.next_n - 1 - token % batch.next_n
    return request, later


@triton.jit
def tokens_seen(batch: BatchView, request: tl.tensor, later: tl.tensor) -> tl.tensor:
    """A token's position plus one, and 0 for padding."""
    length = tl.load(batch.seq_lens + request.to(tl.int64) * batch.length_step)
    return tl.minimum(tl.maximum(length, later) - later, MOST_TOKENS)


@triton.jit
def capped(batch: BatchView, tokens: tl.tensor) -> tl.tensor:
    if batch.capped:
        tokens = tl.minimum(tokens, tl.load(batch.most_seen))
    return tokens


@triton.jit
def count_rows(visibility: Visibility, tokens: tl.tensor) -> tl.tensor:
    """`Visibility.count`."""
    shifted = tl.maximum(tl.maximum(tokens, 0) - visibility.lag, 0)
    begun = tl.minimum(tl.maximum(shifted % visibility.period - visibility.start, 0), visibility.span)
    return shifted // visibility.period * visibility.span + begun


@triton.jit
def visible_rows(
    batch: BatchView, visibility: Visibility, request: tl.tensor, later: tl.tensor, width: tl.tensor
) -> tl.tensor:
    return tl.minimum(count_rows(visibility, capped(batch, tokens_seen(batch, request, later))), width)


@triton.jit
def load_pages(batch: BatchView, request: tl.tensor, places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    row = batch.table + request.to(tl.int64) * batch.table_stride
    return tl.load(row + places.to(tl.int64) * batch.page_step, mask, -1)


@triton.jit
def slots_of_rows(
    batch: BatchView, request: tl.tensor, rows: tl.tensor, page_size: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """-1 for a row that is not wanted, is negative or past the table, or lies on a page that is no page."""
    places = rows // page_size
    page = load_pages(batch, request, places, wanted & (rows >= 0) & (places < batch.pages))
    slots = page.to(tl.int64) * page_size + (rows - places * page_size)
    return tl.where((page >= 0) & (slots <= MAX_SLOTS), slots, -1).to(tl.int32)


@triton.jit
def split_slot(pool: Pool, slot: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The address of a slot's page, and the slot's place there. Exact for every slot that is not negative."""
    page = (tl.umulhi(slot.to(tl.uint32) << 1, pool.reciprocal.to(tl.uint32)) >> pool.shift).to(tl.int32)
    return pool.start.to(tl.pointer_type(tl.uint8)) + page.to(tl.int64) * pool.stride, slot - page * pool.page_size


@triton.jit
def either_pool(condition: tl.tensor, one: Pool, other: Pool) -> Pool:
    return Pool(
        tl.where(condition, one.start, other.start),
        tl.where(condition, one.stride, other.stride),
        tl.where(condition, one.slots, other.slots),
        tl.where(condition, one.page_size, other.page_size),
        tl.where(condition, one.reciprocal, other.reciprocal),
        tl.where(condition, one.shift, other.shift),
    )
