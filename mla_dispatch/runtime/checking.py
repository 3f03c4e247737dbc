"""The checking mode: reads slots, pages and lengths back from the device, and refuses bad ones before an op runs."""

import os

import torch
from torch import Tensor

from mla_dispatch.errors import InputError
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.inputs.cache import MAX_SLOTS
from mla_dispatch.runtime.executor import Executor

NO_CAPTURE_REASON = "the checking mode reads values back from the device"


def checking_requested() -> bool:
    return os.environ.get("MLA_DISPATCH_CHECK", "").strip().lower() not in ("", "0", "false", "no", "off")


class CheckingExecutor(Executor):
    def write(
        self,
        kv: Tensor | None,
        index: Tensor | None,
        latent: Tensor | None,
        rope: Tensor | None,
        index_key: Tensor | None,
        slots: Tensor,
    ) -> None:
        _check_slots(slots, next(pages for pages in (kv, index) if pages is not None))
        targets, counts = slots[slots >= 0].unique(return_counts=True)
        if len(repeated := targets[counts > 1]):
            raise InputError(f"slots holds {int(repeated[0])} more than once, so the tokens' bytes may be mixed")
        super().write(kv, index, latent, rope, index_key, slots)

    def scores(self, index: Tensor, q: Tensor, weights: Tensor, batch: Batch, out: Tensor | None) -> Tensor:
        self._check_batch(batch, len(index))
        return super().scores(index, q, weights, batch, out)

    def top_k(self, scores: Tensor, batch: Batch, out: Tensor | None) -> Tensor:
        self._check_batch(batch, MAX_SLOTS // self._problem.page_size)
        _refuse_any("seq_lens", batch.seq_lens, _live_lengths(batch) > scores.shape[1], "past the width of scores")
        return super().top_k(scores, batch, out)

    def select(self, index: Tensor, q: Tensor, weights: Tensor, batch: Batch, out: Tensor | None) -> Tensor:
        self._check_batch(batch, len(index))
        return super().select(index, q, weights, batch, out)

    def attend(
        self, kv: Tensor, q: Tensor, slots: Tensor, out: Tensor | None, want_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        _check_slots(slots, kv)
        return super().attend(kv, q, slots, out, want_lse)

    def _check_batch(self, batch: Batch, num_pages: int) -> None:
        table, lengths, page_size = batch.block_table, _live_lengths(batch), self._problem.page_size
        width, most = table.shape[1] * page_size, self._problem.max_context
        _refuse_any("seq_lens", lengths, lengths > most, f"above the plan's max_context={most}")
        _refuse_any("seq_lens", lengths, lengths > width, f"past the {width} positions that block_table spans")
        used = torch.arange(0, width, page_size, device=table.device) < lengths[:, None]
        outside = used & ((table < 0) | (table >= num_pages))
        _refuse_any("block_table", table, outside, f"outside the cache's pages 0 to {num_pages - 1}")


def _live_lengths(batch: Batch) -> Tensor:
    """seq_lens, with 0 for the requests that have no token in the batch."""
    return batch.seq_lens * (torch.bincount(batch.requests(), minlength=len(batch.seq_lens)) > 0)


def _check_slots(slots: Tensor, pages: Tensor) -> None:
    count = pages.shape[0] * pages.shape[1]
    outside = (slots < -1) | (slots >= count)
    _refuse_any("slots", slots, outside, f"outside the cache's slots 0 to {count - 1}; use -1 for none")


def _refuse_any(name: str, values: Tensor, bad: Tensor, why: str) -> None:
    if len(places := bad.nonzero()):
        first = places[0].tolist()
        others = f" ({len(places)} entries are wrong)" if len(places) > 1 else ""
        raise InputError(f"{name}{first} is {int(values[tuple(first)])}, {why}{others}")
