"""For the checking mode: reads slots, pages and lengths back from the device, and refuses bad ones."""

import torch
from torch import Tensor

from mla_dispatch.errors import InputError
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.problem import Problem


def check_batch(problem: Problem, batch: Batch, num_pages: int) -> None:
    table, lengths, page_size = batch.block_table, live_lengths(batch), problem.page_size
    width, most = table.shape[1] * page_size, problem.max_context
    refuse_any("seq_lens", lengths, lengths > most, f"above the plan's max_context={most}")
    refuse_any("seq_lens", lengths, lengths > width, f"past the {width} positions that block_table spans")
    used = torch.arange(0, width, page_size, device=table.device) < lengths[:, None]
    outside = used & ((table < 0) | (table >= num_pages))
    refuse_any("block_table", table, outside, f"outside the cache's pages 0 to {num_pages - 1}")


def live_lengths(batch: Batch) -> Tensor:
    """seq_lens, with 0 for the requests that have no token in the batch."""
    return batch.seq_lens * (torch.bincount(batch.requests(), minlength=len(batch.seq_lens)) > 0)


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
