"""`write`: stores new tokens in either cache, or in both."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from mla_dispatch import reference
from mla_dispatch.inputs.arguments import expect, expect_rows, within_plan
from mla_dispatch.inputs.cache import Cache
from mla_dispatch.ops import values
from mla_dispatch.ops.samples import Draw, Measure, Scratch
from mla_dispatch.ops.tensors import BF16, dense, dense_rows
from mla_dispatch.problem import Problem

SLOT_DTYPES = (torch.int32, torch.int64)


@dataclass(slots=True)
class WriteArgs:
    """Either cache is None together with its inputs, which have any row stride."""

    kv: Tensor | None
    index: Tensor | None
    latent: Tensor | None
    rope: Tensor | None  # also None in a model without one
    index_key: Tensor | None
    slots: Tensor  # int32 or int64
    # With more than 1, the last token of each group stores its key, at slot // slots_per_key of the index.
    slots_per_key: int = 1

    def check_values(self, problem: Problem) -> None:
        values.check_slots("slots", self.slots, next(pages for pages in (self.kv, self.index) if pages is not None))
        values.check_distinct("slots", self.slots)


Write = Callable[[WriteArgs], None]


def arguments(
    problem: Problem,
    device: torch.device,
    cache: Cache,
    latent: Tensor | None,
    rope: Tensor | None,
    index_key: Tensor | None,
    slots: Tensor,
) -> WriteArgs:
    spec, tokens = problem.spec, within_plan(problem, "slots", expect_rows("slots", slots, (), SLOT_DTYPES, device))
    kv = index = None
    if latent is not None or rope is not None or index_key is None:
        kv = cache.part("kv")
        latent = dense_rows(expect("latent", latent, (tokens, spec.kv_lora_rank), BF16, device))
        if spec.rope_dim or rope is not None:
            rope = dense_rows(expect("rope", rope, (tokens, spec.rope_dim), BF16, device))
    if index_key is not None:
        index = cache.keys(problem)
        index_key = dense_rows(expect("index_key", index_key, (tokens, spec.index_dim), BF16, device))
    slots_per_key = 1 if kv is None else problem.tokens_per_key
    return WriteArgs(kv, index, latent, rope if spec.rope_dim else None, index_key, dense(slots), slots_per_key)


def sample(draw: Draw, kernel: Write) -> Measure:
    spec, (kv, index), group = draw.spec, draw.empty_caches(), draw.problem.tokens_per_key
    rows, keys = draw.exact(draw.tokens, spec.head_dim), draw.exact(draw.tokens, spec.index_dim)
    slots = draw.shuffled(draw.slots)[: draw.tokens]
    slots[1:2] = -1
    latent, rope = (part.contiguous() for part in rows.split([spec.kv_lora_rank, spec.rope_dim], 1))
    kernel(WriteArgs(kv, index, latent, rope if spec.rope_dim else None, None if index is None else keys, slots, group))

    def error(stored: Tensor, places: Tensor, written: Tensor) -> float:
        expected = torch.zeros_like(stored)
        expected[places[places >= 0].long()] = written[places >= 0].double()
        return reference.relative_error(stored, expected)

    def measure() -> float:
        every = torch.arange(draw.slots, device=draw.device)
        of_rows = error(reference.read_kv(kv, every, spec.kv_lora_rank, spec.rope_dim), slots, rows)
        if index is None:
            return of_rows
        places = (slots // group).where(slots % group == group - 1, -1)
        return max(of_rows, error(reference.read_index(index, every[: draw.pages], spec.index_dim), places, keys))

    return measure


def warm_up(scratch: Scratch, tokens: int) -> Iterator[WriteArgs]:
    spec, group = scratch.problem.spec, scratch.problem.tokens_per_key
    latent, key = scratch.zeros(tokens, spec.kv_lora_rank), scratch.zeros(tokens, spec.index_dim)
    rope = scratch.zeros(tokens, spec.rope_dim) if spec.rope_dim else None
    for dtype in SLOT_DTYPES:
        slots = scratch.zeros(tokens, dtype=dtype) - 1
        yield WriteArgs(scratch.kv, None, latent, rope, None, slots, group)
        if scratch.index is not None:
            yield WriteArgs(scratch.kv, scratch.index, latent, rope, key, slots, group)
            yield WriteArgs(None, scratch.index, None, None, key, slots)
