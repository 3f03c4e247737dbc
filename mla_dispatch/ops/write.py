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
        index = cache.part("index")
        index_key = dense_rows(expect("index_key", index_key, (tokens, spec.index_dim), BF16, device))
    return WriteArgs(kv, index, latent, rope if spec.rope_dim else None, index_key, dense(slots))


def sample(draw: Draw, kernel: Write) -> Measure:
    spec, (kv, index) = draw.spec, draw.empty_caches()
    rows, keys = draw.exact(draw.tokens, spec.head_dim), draw.exact(draw.tokens, spec.index_dim)
    slots = draw.shuffled(draw.slots)[: draw.tokens]
    slots[1:2] = -1
    latent, rope = (part.contiguous() for part in rows.split([spec.kv_lora_rank, spec.rope_dim], 1))
    kernel(WriteArgs(kv, index, latent, rope if spec.rope_dim else None, keys, slots))

    def measure() -> float:
        every_slot = torch.arange(draw.slots, device=draw.device)
        stored_rows = reference.read_kv(kv, every_slot, spec.kv_lora_rank, spec.rope_dim)
        stored = torch.cat([stored_rows, reference.read_index(index, every_slot[: draw.pages], spec.index_dim)], 1)
        expected = torch.zeros_like(stored)
        expected[slots[slots >= 0].long()] = torch.cat([rows, keys], 1)[slots >= 0].double()
        return reference.relative_error(stored, expected)

    return measure


def warm_up(scratch: Scratch, tokens: int) -> Iterator[WriteArgs]:
    spec = scratch.problem.spec
    latent, key = scratch.zeros(tokens, spec.kv_lora_rank), scratch.zeros(tokens, spec.index_dim)
    rope = scratch.zeros(tokens, spec.rope_dim) if spec.rope_dim else None
    for dtype in SLOT_DTYPES:
        slots = scratch.zeros(tokens, dtype=dtype) - 1
        yield WriteArgs(scratch.kv, scratch.index, latent, rope, key, slots)
        yield WriteArgs(scratch.kv, None, latent, rope, None, slots)
        yield WriteArgs(None, scratch.index, None, None, key, slots)
