"""Prints the host time of each op: the dispatch layer alone, over kernels that do nothing, and with the launches."""

import time
from unittest import mock

import torch

import mla_dispatch as md
from mla_dispatch.runtime import executor

TOKENS, CALLS, REPEATS = 8, 100, 50


def idle_kernel(decision, candidate, device, workspace):
    if "scores" in candidate.rule.kernel:
        return lambda args: args.out
    return lambda args: (getattr(args, "out", None), None)  # attend must answer with its `out`


def calls_of(plan):
    def zeros(*size, dtype=torch.bfloat16):
        return torch.zeros(TOKENS, *size, dtype=dtype, device=plan.device)

    spec, cache = plan.spec, plan.allocate_cache(4)
    batch = md.Batch.decode(zeros(4, dtype=torch.int32), zeros(dtype=torch.int32) + 1)
    new = zeros(512), zeros(64), zeros(128), zeros(dtype=torch.int32) - 1
    query = zeros(spec.index_heads, 128), zeros(spec.index_heads, dtype=torch.float32)
    scores, slots = zeros(256, dtype=torch.float32), zeros(spec.topk, dtype=torch.int32)
    q, out = zeros(spec.num_heads, 576), zeros(spec.num_heads, 512)
    return {
        "write": lambda: plan.write(cache, *new),
        "scores": lambda: plan.scores(cache, *query, batch, out=scores),
        "top_k": lambda: plan.top_k(scores, batch, out=slots),
        "select": lambda: plan.select(cache, *query, batch, out=slots),
        "attend": lambda: plan.attend(cache, q, slots, out=out),
    }


def microseconds(call):
    best = float("inf")
    for _ in range(REPEATS):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        best = min(best, time.perf_counter() - start)
    return 1e6 * best / CALLS


def main():
    spec = md.ModelSpec.from_config("deepseek-v3.2", tensor_parallel=8)
    with mock.patch.object(executor, "bind_candidate", idle_kernel):
        plans = {"dispatch": md.plan(spec, "fp8")}
    if torch.cuda.is_available():
        plans["with launches"] = md.plan(spec, "fp8")
    for name, plan in plans.items():
        print(f"{name}:", ", ".join(f"{op} {microseconds(call):.1f} us" for op, call in calls_of(plan).items()))


if __name__ == "__main__":
    main()
