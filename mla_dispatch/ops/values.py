"""For the checking mode: reads slots, pages and lengths back from the device, and refuses bad ones."""

import torch
from torch import Tensor

from mla_dispatch.errors import InputError
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.problem import Problem


def check_batch(problem: Problem, batch: Batch, num_pages: int) -> None:
    check_lengths(problem, batch)
    table, lengths, page_size = batch.block_table, live_lengths(batch), problem.page_size
    width, rows = table.shape[1] * page_size, problem.storage.count(lengths)
    refuse_any("seq_lens", lengths, rows > width, f"past the {width} positions that block_table spans")
    used = torch.arange(0, width, page_size, device=table.device) < rows[:, None]
    outside = used & ((table < 0) | (table >= num_pages))
    refuse_any("block_table", table, outside, f"outside the cache's pages 0 to {num_pages - 1}")


def check_lengths(problem: Problem, batch: Batch) -> None:
    if (counts := batch.device_query_lens) is not None:
        refuse_any("query_lens", counts, counts < 0, "negative")
        refuse_any("query_lens", counts, counts.cumsum(0) > batch.num_tokens, f"past num_tokens={batch.num_tokens}")
    lengths, most = live_lengths(batch), problem.max_context
    refuse_any("seq_lens", lengths, lengths > most, f"above the plan's max_context={most}")
    too_short = (lengths > 0) & (lengths < _new_tokens(batch))
    refuse_any("seq_lens", lengths, too_short, "fewer than that request's new tokens; the lengths must count them")


def _new_tokens(batch: Batch) -> Tensor:
    if batch.device_query_lens is not None:
        return batch.device_query_lens
    return torch.bincount(batch.requests(), minlength=len(batch.seq_lens))


def live_lengths(batch: Batch) -> Tensor:
    """seq_lens, with 0 for the requests that have no token in the batch."""
    return batch.seq_lens * (_new_tokens(batch) > 0)


def check_slots(name: str, slots: Tensor, pages: Tensor) -> None:
    count = pages.shape[0] * pages.shape[1]
    outside = (slots < -1) | (slots >= count)
    refuse_any(name, slots, outside, f"outside the cache's slots 0 to {count - 1}; use -1 for none")


def check_distinct(name: str, slots: Tensor) -> None:
    targets, counts = slots[slots >= 0].unique(return_counts=True)
    if len(repeated := targets[counts > 1]):
        raise InputError(f"{name} holds {int(repeated[0])} more than once, so the tokens' bytes may be mixed")


def refuse_any(name: str, values: Tensor, bad: Tensor, why: str) -> None:
    if len(places := bad.nonzero()):
        first = places[0].tolist()
        others = f" ({len(places)} entries are wrong)" if len(places) > 1 else ""
        raise InputError(f"{name}{first} is {int(values[tuple(first)])}, {why}{others}")
