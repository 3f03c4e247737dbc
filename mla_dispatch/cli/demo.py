"""Prefill a paged cache in each kind of layer, decode some steps, and compare them with the float64 reference."""

import argparse
import statistics
import time
import warnings
from dataclasses import replace
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from mla_dispatch.arithmetic import ceil_div, round_up
from mla_dispatch.cli.arguments import add_model_arguments, config_source, positive_int, spec_from
from mla_dispatch.cli.demo_check import Errors
from mla_dispatch.cli.demo_layer import Layer
from mla_dispatch.errors import ConfigError, FallbackWarning
from mla_dispatch.facts import BF16
from mla_dispatch.matrix.decision import Decision
from mla_dispatch.matrix.explain import chosen_kernels, describe_problem
from mla_dispatch.probing.gpu import resolve_device
from mla_dispatch.runtime.plan import Plan
from mla_dispatch.runtime.planner import plan as make_plan
from mla_dispatch.spec import ModelSpec, layer_kinds

GPU_CONTEXT, GPU_CHUNK = 8192, 2048
CPU_CONTEXT, CPU_CHUNK = 512, 256
CPU_TOPK = 128  # tokens
CPU_SHAPES = {"num_heads": 8, "index_heads": 16, "index_first": 16, "index_last": 48, "candidate_blocks": 24}

FP8_WRITE_LIMIT = 2**-4  # e4m3 keeps four significant bits
SELECT_LIMIT = 0.01  # scores summed in fp32 may swap neighbours at the cut
ATTEND_LIMIT = 5e-3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.set_defaults(kv_cache_dtype="fp8")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    parser.add_argument(
        "--requests", type=positive_int, default=4, metavar="N", help="requests in the batch (default: 4)"
    )
    parser.add_argument(
        "--context",
        type=positive_int,
        metavar="N",
        help=f"tokens in the longest prompt (default: {GPU_CONTEXT} on a GPU, {CPU_CONTEXT} on a CPU)",
    )
    parser.add_argument("--steps", type=positive_int, default=16, metavar="N", help="decode steps (default: 16)")


def run(args: argparse.Namespace) -> int:
    device, console = resolve_device(args.device), Console(highlight=False, markup=False)
    on_gpu = device.type == "cuda"
    context = args.context or (GPU_CONTEXT if on_gpu else CPU_CONTEXT)
    prompts = [ceil_div(context * (args.requests - request), args.requests) for request in range(args.requests)]
    kinds = _kinds(args)
    if not on_gpu:
        console.print("On the CPU, the demo shrinks the model's heads and topk.")

    plan, passed = None, True
    for title, spec in kinds:
        if len(kinds) > 1:
            console.rule(title, align="left")
        began = time.perf_counter()
        with console.status("Choosing kernels"), warnings.catch_warnings(action="ignore", category=FallbackWarning):
            plan = make_plan(
                _sized(spec if on_gpu else _shrunk(spec), context + args.steps),
                args.kv_cache_dtype,
                device=device,
                max_tokens=max(args.requests, GPU_CHUNK if on_gpu else CPU_CHUNK),
                max_context=context + args.steps,
                share_workspace=plan,
            )
        _print_kernels(console, plan._decision)
        passed &= _print_errors(console, plan, _run_layer(console, plan, prompts, args.steps, began))
    if passed:
        console.print("Passed.", style="bold green")
    else:
        console.print("Failed. `mla-dispatch doctor --verify` finds the kernel at fault.", style="bold red")
    return 0 if passed else 1


def _kinds(args: argparse.Namespace) -> list[tuple[str, ModelSpec]]:
    if args.layer is not None:
        return [("", spec_from(args))]
    kinds = layer_kinds(config_source(args.model), args.tp)
    return [(f"{kind.name}: {len(kind.layers)} of the model's layers", kind.spec) for kind in kinds]


def _shrunk(spec: ModelSpec) -> ModelSpec:
    most = CPU_SHAPES | {"topk": max(1, CPU_TOPK // (1 if spec.index_groups else spec.index_ratio))}
    if spec.index_groups:
        most["topk"] = most["index_budget"] = round_up(CPU_TOPK, 2 * spec.index_ratio)
    shrunk: Any = {name: min(limit, getattr(spec, name)) for name, limit in most.items()}
    return replace(spec, **shrunk)


def _sized(spec: ModelSpec, context: int) -> ModelSpec:
    """A layer with no indexer attends to all its entries."""
    return replace(spec, topk=ceil_div(context, spec.index_ratio)) if spec.topk and not spec.index_heads else spec


def _run_layer(console: Console, plan: Plan, prompts: list[int], steps: int, began: float) -> Errors:
    device = plan.device
    try:
        with torch.cuda.device(device if device.type == "cuda" else -1), console.status("Running"):
            layer = Layer(plan, len(prompts))
            layer.prefill(prompts)  # compiles whatever is compiled on first use
            warm_up = time.perf_counter() - began
            prefill, decode = layer.prefill(prompts), statistics.median(layer.decode(steps))
    except torch.OutOfMemoryError as error:
        raise ConfigError(f"{device} ran out of memory; lower --requests or --context, or raise --tp") from error

    console.print(f"\nOne layer, {len(prompts)} requests with prompts of {prompts[-1]:,} to {prompts[0]:,} tokens:")
    console.print(f"  planning and warm-up  {warm_up:.1f} s")
    console.print(f"  prefill               {prefill * 1e3:,.1f} ms for {sum(prompts):,} tokens")
    how = "replayed from one CUDA graph" if plan.cudagraph else "eager"
    console.print(f"  decode                {decode * 1e6:,.0f} us a step (median of {steps}, {how})")
    return layer.errors


def _print_kernels(console: Console, decision: Decision) -> None:
    console.print(describe_problem(decision), end="\n\n")
    table = Table("op", "calls of", "backend", "rule", "checked", box=None)
    for route, tokens, band in chosen_kernels(decision):
        table.add_row(route, tokens, band.rule.backend, band.rule.id, band.rule.checked_on(decision.sm))
    console.print(table)
    if decision.sm and decision.problem.spec.index_heads and decision.falls_back("scores"):
        console.print("The torch indexer is many times slower than a kernel, and turns graphs off.", style="yellow")
    console.print("`mla-dispatch doctor` says why, and what else could run.", style="dim")


def _print_errors(console: Console, plan: Plan, errors: Errors) -> bool:
    """Whether every error is within its limit."""
    write_limit = 0.0 if plan.cache_format == BF16 else FP8_WRITE_LIMIT
    rows = [
        ("write", "relative error of the cached rows", errors.write, write_limit),
        ("select", "share of the best positions missed", errors.select, SELECT_LIMIT),
        ("attend", "relative error", errors.attend, ATTEND_LIMIT),
    ]
    rows = [row for row in rows if plan.spec.index_heads or row[0] != "select"]
    console.print(f"\nAgainst the float64 reference, the worst of {errors.tokens} tokens:")
    table = Table("op", "measure", "error", "limit", "", box=None)
    for op, measure, error, limit in rows:
        good = error <= limit
        table.add_row(
            op, measure, f"{error:.1e}", f"{limit:.1e}", "ok" if good else "TOO LARGE", style=None if good else "red"
        )
    console.print(table)
    console.print()
    return all(error <= limit for _, _, error, limit in rows)
