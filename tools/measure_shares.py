"""One rank's kernel time for a decode step under shard="context", on a single GPU, by the method of `bench`.

No rank but the first exists. What the others would send is made from its own data, so no communication is timed.
"""

import argparse
import warnings
from dataclasses import replace
from unittest import mock

import torch

import mla_dispatch as md
from mla_dispatch.bench.grids import K, M
from mla_dispatch.bench.pools import Pools
from mla_dispatch.bench.results import Cell
from mla_dispatch.bench.timing import Timer
from mla_dispatch.bench.workloads.attend import Step
from mla_dispatch.errors import FallbackWarning
from mla_dispatch.probing.gpu import resolve_device
from mla_dispatch.problem import Problem, Shard
from mla_dispatch.runtime import planner

SPEC = md.ModelSpec.from_config("deepseek-v3.2", tensor_parallel=8)
WORLDS = (1, 2, 4, 8)


class Echo:
    """Ranks that hold what the first does. Their keys differ only in position, so they share the picks equally."""

    rank = 0

    def __init__(self, world, device):
        self.world, self.ranks = world, torch.arange(world, device=device)[:, None, None]

    def gather(self, mine):
        return mine - self.ranks if mine.dtype == torch.int64 else mine.expand(self.world, *mine.shape).contiguous()

    def trade(self, parts):
        return parts


def plan_for(spec, world, context, device):
    with (
        mock.patch.object(planner, "shard_of", return_value=Shard("context", 0, world) if world > 1 else None),
        mock.patch.object(planner, "Exchange", return_value=Echo(world, device)),
    ):
        return md.plan(spec, "fp8", device=device, max_context=context)


def measure(plan, world, requests, context, pools, timer):
    shape = {"query": "e4m3", "requests": requests, "context": context // world}
    step = Step(Cell(suite="step", shape=shape), Problem(plan.spec, plan.cache_format), pools)
    step.batch.seq_lens.mul_(world)
    timing = timer.on_device(step.through_plan(plan), step.sets, capturable=plan.cudagraph)
    slots, out = timing.outputs
    assert abs(float((slots >= 0).sum()) * world / slots.numel() - 1) < 0.05
    assert out.isfinite().all()
    return timing.median


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worlds", type=int, nargs="+", choices=WORLDS, default=WORLDS)
    worlds = parser.parse_args(arguments).worlds
    warnings.simplefilter("ignore", FallbackWarning)
    device = resolve_device(None)
    tiny = device.type == "cpu"
    spec, contexts = (replace(SPEC, topk=64), (1024,)) if tiny else (SPEC, (128 * K, M))
    with torch.cuda.stream(None if tiny else torch.cuda.Stream(device)):
        pools, timer = Pools(device, small=tiny), Timer(device, 1 if tiny else 9)
        plans = {world: plan_for(spec, world, max(contexts), device) for world in worlds}
        print("requests x context: microseconds with", *worlds, "shares")
        for requests in (1, 8):
            for context in contexts:
                times = [measure(plan, world, requests, context, pools, timer) for world, plan in plans.items()]
                print(f"{requests} x {context}:", *(f"{time:.1f}" for time in times), flush=True)


if __name__ == "__main__":
    main()
