"""Warms a plan up in a fresh process, serves 200 batches, and prints what was compiled before and during them."""

import json
import os
import random
import sys
import time
from pathlib import Path

import torch

import mla_dispatch as md
from tests.conformance import data
from tests.conformance.rules import Shape
from tests.runtime.steps import make_plan

CONTEXT, MAX_TOKENS, PAGES = 32768, 300, 600


def binaries():
    return sorted(str(path) for path in Path(os.environ["SWEEP_CACHES"]).rglob("*") if path.is_file())


def serve(plan, shape, cache, rng):
    requests = rng.choice([1, rng.randint(1, 8), rng.randint(1, 70)])
    pages = rng.randint(1, CONTEXT // 64)
    table = plan.upload([[rng.randrange(PAGES) for _ in range(pages)]] * requests)
    lengths = plan.upload([rng.randint(0, 64 * pages) for _ in range(requests)])
    if next_n := rng.randint(0, 4):
        batch = md.Batch.decode(table, lengths, next_n)
    else:
        batch = md.Batch.ragged(table, lengths, [rng.randint(1, MAX_TOKENS // requests) for _ in range(requests)])
    tokens = batch.num_tokens
    targets = plan.upload(rng.sample(range(64 * PAGES), tokens)).to(rng.choice([torch.int32, torch.int64]))
    plan.write(cache, *data.new_tokens(shape, tokens), targets)
    q, weights = data.index_queries(shape, tokens)
    q = q.to(rng.choice([torch.bfloat16, data.E4M3]))
    halves = rng.random() < 0.3
    slots = (
        plan.top_k(plan.scores(cache, q, weights, batch), batch) if halves else plan.select(cache, q, weights, batch)
    )
    plan.attend(cache, data.queries(shape, tokens), slots, return_lse=rng.random() < 0.5)


def main(disable):
    shape, rng = Shape(heads=64), random.Random(0)
    plan = make_plan(shape, max_tokens=MAX_TOKENS, max_context=CONTEXT, disable=disable)
    wrapped = data.poisoned_cache(plan, Shape(strided=True, scales="arbitrary"), PAGES)
    wrapped.kv.zero_()
    wrapped.index.zero_()
    caches, start = [plan.allocate_cache(PAGES), wrapped], time.perf_counter()
    plan.warmup()
    torch.cuda.synchronize()
    seconds, warm = time.perf_counter() - start, binaries()
    torch.cuda.set_sync_debug_mode("error")
    for _ in range(200):
        serve(plan, shape, rng.choice(caches), rng)
    torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    print(json.dumps({"seconds": seconds, "warm": len(warm), "late": sorted(set(binaries()) - set(warm))}))


if __name__ == "__main__":
    main(sys.argv[1:])
