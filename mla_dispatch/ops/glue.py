"""The small steps around the four ops, in torch, with no host sync. A subclass has each as one Triton launch.

`storage` says which of a request's tokens have a row in a cache, and `page_size` how many rows a page has.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.inputs.cache import MAX_SLOTS
from mla_dispatch.inputs.token_map import map_on_device
from mla_dispatch.picking import Visibility
from mla_dispatch.problem import Problem

NO_KEY = -(2**63)
POSITION_MASK = 2**31 - 1


class Glue:
    def token_map(self, query_lens: Tensor, tokens: int) -> Tensor:
        """A batch's `token_map`, from lengths on the device. Tokens past their sum see nothing."""
        return map_on_device(query_lens, tokens)

    def new_slots(self, batch: Batch, storage: Visibility, page_size: int, out: Tensor) -> None:
        """Into int32 [T]: the slot of the row that each token adds, or -1."""
        seen = batch.tokens_seen()
        row = storage.count(seen - 1)
        adds = storage.count(batch.capped(seen)) > row
        out.copy_(_slots(batch, row.where(adds, -1)[:, None], page_size)[:, 0])

    def slots_at(
        self, positions: Tensor, batch: Batch, ratio: int, share: Visibility, page_size: int, out: Tensor
    ) -> None:
        """Into int32 [T, K], which may be `positions` (int32 or int64). -1 where this rank has no such row.

        A request has a position for every `ratio` of its tokens, and `share` says which of them lie here.
        """
        exists = (positions >= 0) & (positions < batch.capped(batch.seq_lens)[batch.requests()][:, None] // ratio)
        rows = share.count(positions)
        out.copy_(_slots(batch, rows.where(exists & (share.count(positions + 1) > rows), -1), page_size))

    def recent(self, batch: Batch, storage: Visibility, page_size: int, out: Tensor) -> None:
        """Into int32 [T, n]: the slots of the last n rows that each token sees, the oldest first, then -1."""
        visible = batch.visible(batch.block_table.shape[1] * page_size, storage)[:, None]
        rows = (visible - out.shape[1]).clamp(min=0) + torch.arange(out.shape[1], device=out.device)
        out.copy_(_slots(batch, rows.where(rows < visible, -1), page_size))

    def copy_slots(self, regions: Sequence[tuple[Tensor, int]], source: Tensor, target: Tensor) -> None:
        """Every row is read before any is written. A pair with a slot outside the cache is skipped.

        Each region is uint8 [pages, page_size, n], given with how many slots share a row: the last of them moves it.
        """
        for pages, share in regions:
            page_size, count = pages.shape[1], len(pages) * pages.shape[1] * share
            moved = (source >= 0) & (source < count) & (source % share == share - 1) & (target % share == share - 1)
            rows = source.long().where(moved, 0) // share
            with torch.inference_mode():  # an engine's cache may be an inference tensor
                scatter(pages, (target.long() // share).where(moved, -1), pages[rows // page_size, rows % page_size])

    def merge(self, outs: Sequence[Tensor], lses: Sequence[Tensor], sink: Tensor | None) -> tuple[Tensor, Tensor]:
        """Dense [T, heads, n] with fp32 LSEs [T, heads]. Where an LSE is infinite, the part is empty."""
        logs = torch.stack(list(lses))
        empty = logs.isinf()
        logs = logs.masked_fill(empty, -torch.inf)
        lse = logs.logsumexp(0)
        weights = (logs - (lse if sink is None else torch.logaddexp(lse, sink))).exp()
        parts = torch.stack(list(outs)) * weights[..., None]
        return parts.masked_fill(empty[..., None], 0).sum(0).to(outs[0].dtype), lse

    def block_maxima(self, scores: Tensor, batch: Batch, visibility: Visibility, size: int) -> Tensor:
        """fp32 [T, blocks]: the best visible score in each block of `size`. Blocks that are not seen hold anything."""
        width = scores.shape[1]
        unseen = torch.arange(width, device=scores.device) >= batch.visible(width, visibility)[:, None]
        padded = pad(scores.masked_fill(unseen, -torch.inf), (0, -width % size), value=-torch.inf)
        return padded.unflatten(1, (ceil_div(width, size), size)).amax(2)

    def candidate_slots(
        self, columns: Tensor, candidates: Tensor, batch: Batch, problem: Problem, out: Tensor, positions: Tensor | None
    ) -> None:
        """Into int32 [T, K], which may be `columns`: the visible entries that picked columns stand for, then -1."""
        size, page_size = problem.spec.candidate_block_size, problem.page_size
        visible = batch.visible(batch.block_table.shape[1] * page_size, problem.visibility)[:, None]
        blocks = candidates.gather(1, columns.clamp(min=0).long() // size).long()
        entries = blocks * size + columns % size
        entries = compact(entries, (columns >= 0) & (blocks >= 0) & (entries < visible))
        out.copy_(_slots(batch, entries, page_size))
        if positions is not None:
            positions.copy_(entries)

    def rank_keys(self, scores: Tensor, rows: Tensor, storage: Visibility, out: Tensor) -> None:
        """Into int64 [T, K]: for each picked row, a key that sorts by score, then the earlier token first."""
        picked = ordered_keys(scores.gather(1, rows.clamp(min=0).long())).long()
        out.copy_(((picked << 32) + POSITION_MASK - storage.position(rows.long())).where(rows >= 0, NO_KEY))

    def keep_best(self, keys: Tensor, rank: int, out: Tensor) -> None:
        """Into int32 [T, K]: the positions of a rank's keys among the K best of [ranks, T, K], then -1."""
        least = keys.transpose(0, 1).flatten(1).topk(keys.shape[2], sorted=False).values.amin(1, keepdim=True)
        own = keys[rank]
        out.copy_(compact(POSITION_MASK - (own & POSITION_MASK), (own >= least) & (own != NO_KEY)))


def ordered_keys(scores: Tensor) -> Tensor:
    """int32 keys in the scores' order, all above the least int32. Zeros tie, and NaN is the largest."""
    bits = (scores + 0.0).view(torch.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).masked_fill_(scores.isnan(), 0x7FFFFFFF)


def scatter(pages: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Writes `rows` at `slots`, but for slots outside `pages`.

    Dropping those would need a sync. Each repeats a valid row's write instead, or, if there is none,
    writes slot 0's own bytes back.
    """
    page_size = pages.shape[1]
    valid = (slots >= 0) & (slots < len(pages) * page_size)
    source = torch.where(valid, torch.arange(len(slots), device=slots.device), valid.byte().argmax())
    any_valid = valid.any()
    targets = slots[source] * any_valid
    pages[targets // page_size, targets % page_size] = torch.where(any_valid, rows[source], pages[0, 0])


def slots_of_rows(batch: Batch, requests: Tensor, rows: Tensor, page_size: int) -> Tensor:
    """int64 [T, K], for `requests` [T]. A row outside the table, or on a page that cannot be, gives -1."""
    inside = (rows >= 0) & (rows // page_size < batch.block_table.shape[1])
    rows = rows.long().where(inside, 0)
    slots = batch.block_table[requests[:, None], rows // page_size].long() * page_size + rows % page_size
    return slots.where(inside & (slots >= 0) & (slots <= MAX_SLOTS), -1)


def _slots(batch: Batch, rows: Tensor, page_size: int) -> Tensor:
    return slots_of_rows(batch, batch.requests(), rows, page_size)


def compact(values: Tensor, kept: Tensor) -> Tensor:
    return values.where(kept, -1).gather(1, (~kept).byte().argsort(dim=1, stable=True))
