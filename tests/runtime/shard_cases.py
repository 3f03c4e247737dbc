"""Run by test_shards.py on four ranks. Groups of 2, 3 and 4 must each give what one rank with the whole cache does."""

import json
import sys
import warnings
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import mla_dispatch as md
from mla_dispatch import reference
from mla_dispatch.errors import FallbackWarning
from tests.conformance import data
from tests.conformance.models import GLM_FLASH, LONGCAT, V4
from tests.conformance.rules import BASE, DEVICE, TOPK
from tests.conformance.verdicts import ATTEND_ERROR, LSE_ERROR, assert_select
from tests.runtime.families import FAMILIES, Layer
from tests.runtime.steps import make_plan

SHAPE = replace(BASE, heads=4, sinks=True, page=16)
LENGTHS = [3 * TOPK + 5, 0, 1, TOPK + 1, 7]
BATCHES = {"decode": 1, "draft": 3, "prefill": [17, 2, 1, 0, 7]}


@dataclass
class Side:
    """A plan whose cache holds the same tokens as any other side's, on pages of its own."""

    plan: md.Plan
    table: torch.Tensor
    cache: md.Cache

    @classmethod
    def filled(cls, plan, tokens, seed):
        pages = -(-LENGTHS[0] // SHAPE.page)
        order = torch.randperm(len(LENGTHS) * pages, generator=torch.Generator().manual_seed(seed))
        side = cls(plan, order.view(-1, pages).int().to(DEVICE), data.poisoned_cache(plan, SHAPE, len(order)))
        plan.write(side.cache, *tokens, plan.new_slots(side.batch(LENGTHS)))
        return side

    def batch(self, new):
        make = md.Batch.decode if isinstance(new, int) else md.Batch.ragged
        return make(self.table, data.ints(LENGTHS), new)


def gathered(tensor, group):
    parts = [None] * dist.get_world_size(group)
    dist.all_gather_object(parts, tensor.cpu(), group=group)
    return [part.to(DEVICE) for part in parts]


def context(group, interleave, ties):
    rank, world = dist.get_rank(group), dist.get_world_size(group)
    every_head, options = replace(SHAPE, heads=4 * world), {"max_tokens": sum(LENGTHS), "batch_invariant": True}
    latent, rope, keys = data.new_tokens(SHAPE, sum(LENGTHS))
    tokens = latent, rope, keys[torch.arange(len(keys)) % 5] if ties else keys
    whole = Side.filled(make_plan(every_head, **options), tokens, 9)
    part = Side.filled(make_plan(SHAPE, group=group, shard="context", interleave=interleave, **options), tokens, rank)
    stored = int((part.cache.kv != data.POISON).any(2).sum())
    assert stored == sum(position // interleave % world == rank for n in LENGTHS for position in range(n))

    for new in BATCHES.values():
        count, mine = whole.batch(new).num_tokens, slice(4 * rank, 4 * rank + 4)
        query, q, sink = (
            data.index_queries(SHAPE, count),
            data.queries(every_head, count),
            data.randn(4 * world).float(),
        )
        slots, positions = whole.plan.select(whole.cache, *query, whole.batch(new), return_positions=True)
        own_slots, own = part.plan.select(part.cache, *query, part.batch(new), return_positions=True)
        assert ((own // interleave % world == rank) | (own == -1)).all()
        together = torch.cat(gathered(own, group), 1).sort(1).values
        assert torch.equal(together[:, -TOPK:], positions.sort(1).values)
        assert (together[:, :-TOPK] == -1).all()
        for again in (
            part.plan.slots_at(positions, part.batch(new)),
            part.plan.top_k(part.plan.scores(part.cache, *query, part.batch(new)), part.batch(new)),
        ):
            assert torch.equal(again.sort(1).values, own_slots.sort(1).values)

        halves = q[:, mine].split([512, 64], 2)
        out, lse = part.plan.attend(part.cache, halves, own_slots, sink=sink[mine] + 4, return_lse=True)
        expected, expected_lse = reference.attend(whole.cache.kv, q, slots, SHAPE.spec.softmax_scale, sink=sink + 4)
        assert reference.relative_error(out, expected[:, mine]) < ATTEND_ERROR
        torch.testing.assert_close(lse.double(), expected_lse[:, mine], rtol=0, atol=LSE_ERROR)


def indexer(group, shape, new):
    """A rank that scored another's tokens would meet NaN."""
    rank, world = dist.get_rank(group), dist.get_world_size(group)
    layer = Layer(shape, new, group=group, shard="indexer", max_tokens=64)
    layer.move_to([layer.longest, 100, 9])
    layer.verify(layer.step())
    index_q, weights = layer.index_inputs
    step = new if isinstance(new, int) else 1
    share = -(-len(index_q) // step // world) * step
    mine = (torch.arange(len(index_q), device=DEVICE) // share == rank)[:, None]
    slots = layer.plan.select(layer.far, index_q, weights.where(mine, torch.nan), layer.batch)
    assert_select(shape, layer.far, layer.scene, index_q, weights, slots)


def refusal(group, **options):
    try:
        make_plan(**{"group": group, "shard": "context"} | options)
    except md.MLADispatchError as error:
        return f"{type(error).__name__}: {error}"
    return "planned"


def main(folder):
    warnings.simplefilter("ignore", FallbackWarning)
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    rank, results = dist.get_rank(), {}
    groups = {world: dist.new_group(range(4 - world, 4)) for world in (2, 3, 4)}
    cases = {
        "context": (context, 1, False),
        "context with ties": (context, 1, True),
        "context in blocks": (context, 16, True),
        "indexer in prefill": (indexer, BASE, [20, 0, 3]),
        "indexer with candidates": (indexer, FAMILIES["v4.1"], 6),
        "indexer with groups": (indexer, GLM_FLASH, [9, 7, 3]),
    }
    for world, group in groups.items():
        for name, (case, *arguments) in cases.items() if rank >= 4 - world else ():
            torch.manual_seed(0)
            case(group, *arguments)
            results[f"{name} on {world}"] = "passed"
    first = rank == 0
    results |= {
        "shard": refusal(groups[4], shard=None if first else "context"),
        "interleave": refusal(groups[4], interleave=1 + first),
        "topk": refusal(groups[4], shape=replace(BASE, topk=TOPK + first)),
        "max_tokens": refusal(groups[4], shard="indexer", max_tokens=8 + first),
        "batch_invariant": refusal(groups[4], batch_invariant=first),
        "window": refusal(groups[4], shape=V4),
        "index_ratio": refusal(groups[4], shape=GLM_FLASH),
        "index_first": refusal(groups[4], shape=LONGCAT),
    }
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
