"""Measure which kernel is the fastest on this GPU, by token count, and save that for later plans."""

import argparse
from collections.abc import Iterable
from dataclasses import replace

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from mla_dispatch.bench import crossovers
from mla_dispatch.bench.progress import measure_with_progress
from mla_dispatch.bench.results import Result
from mla_dispatch.bench.runner import Runner, Settings, rule_for
from mla_dispatch.cli.arguments import add_model_arguments, positive_int, spec_from
from mla_dispatch.errors import ConfigError
from mla_dispatch.matrix.decision import Decision
from mla_dispatch.matrix.explain import describe_problem
from mla_dispatch.matrix.options import Options
from mla_dispatch.probing.gpu import resolve_device
from mla_dispatch.probing.machine import probe
from mla_dispatch.runtime.planner import Request, decide_request, require_served
from mla_dispatch.runtime.tuning import overlay_path, save_tuning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    for name, default, meaning in (
        ("--page-size", Request.page_size, "as in md.plan"),
        ("--max-tokens", Request.max_tokens, "the largest batch to measure"),
        ("--context", 32768, "a typical request's length"),
        ("--next-n", 2, "a request's tokens in a speculative step"),
        ("--repeats", Settings.repeats, "replays of each graph"),
    ):
        parser.add_argument(
            name, type=positive_int, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )
    parser.add_argument("--deterministic", action="store_true", help="tune plans made with deterministic=True")
    parser.add_argument("--device", help="cuda or cuda:N (default: the current GPU)")
    parser.add_argument("--skip", nargs="+", default=[], metavar="RULE", help="rules to leave out")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--dry-run", action="store_true", help="measure and print, but save nothing")
    action.add_argument("--reset", action="store_true", help="delete this problem's overlay")


def run(args: argparse.Namespace) -> int:
    console, device = Console(highlight=False, markup=False), resolve_device(args.device)
    if args.next_n < 2:
        raise ConfigError("--next-n must be at least 2; plain decode is always measured")
    request = Request(
        spec_from(args),
        Options.from_arguments(),
        args.kv_cache_dtype,
        page_size=args.page_size,
        max_tokens=args.max_tokens,
        max_context=args.context,
        deterministic=args.deterministic,
        stored_tuning=False,
    )
    environment = probe(device)
    untuned = require_served(decide_request(request, environment))
    problem = untuned.problem
    path = overlay_path(environment, problem)
    try:
        if args.reset:
            console.print(f"Deleted {path}" if path.exists() else "This problem has no overlay.", soft_wrap=True)
            path.unlink(missing_ok=True)
            return 0
        if not args.dry_run:  # before minutes of measuring
            path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(error) from error

    routes = crossovers.contested_routes(untuned)
    if not routes:
        console.print(f"Nothing to tune: no op has two kernels to choose from on {describe_problem(untuned)}.")
        return 0
    console.print(f"Tuning {describe_problem(untuned)}. Times are in microseconds.")
    torch.manual_seed(0)
    settings = Settings(args.repeats, torch=device.type == "cpu", skip=("bare-*", *args.skip))
    results = _measure(Runner(request, device, environment, settings), routes, args, console)
    winners = {
        route: [(n, rule) for n, result in measured.items() if (rule := crossovers.winner(untuned, route, n, result))]
        for route, measured in results.items()
    }
    tuning = {route: crossovers.bands_of(found) for route, found in winners.items() if found}
    tuned = decide_request(replace(request, options=replace(request.options, tuning=tuning)), environment)
    console.print(_comparison(untuned, tuned, results))
    if not args.dry_run:
        try:
            save_tuning(environment, problem, tuning)
        except OSError as error:
            raise _unwritable(error) from error
        console.print(f"Saved {path}. Plans for this problem on this GPU now follow it.", soft_wrap=True)
    return int(any(result.faults for measured in results.values() for result in measured.values()))


def _unwritable(error: OSError) -> ConfigError:
    return ConfigError(f"cannot change {error.filename} ({error.strerror}); set MLA_DISPATCH_HOME to a writable folder")


def _measure(
    runner: Runner, routes: Iterable[str], args: argparse.Namespace, console: Console
) -> dict[str, dict[int, Result]]:
    cells = {
        (route, tokens): cell
        for route in routes
        for tokens, cell in crossovers.cells_for(route, args.max_tokens, args.context, args.next_n).items()
    }
    results: dict[str, dict[int, Result]] = {}
    for (route, tokens), result in zip(cells, measure_with_progress(runner, [*cells.values()], console), strict=True):
        results.setdefault(route, {})[tokens] = result
    return results


def _comparison(untuned: Decision, tuned: Decision, results: dict[str, dict[int, Result]]) -> Table:
    def bands(decision: Decision, route: str) -> str:
        return "\n".join(
            band.rule.id + (f" up to {band.max_tokens}" if band.max_tokens else "") for band in decision.routes[route]
        )

    table = Table("route", "the matrix's order", "measured here", "largest gain", box=box.HORIZONTALS, show_lines=True)
    for route, measured in results.items():
        gains = {}
        for tokens, result in measured.items():
            before, after = (result.time_of(rule_for(decision, route, tokens)) for decision in (untuned, tuned))
            if before and after and before > after:
                gains[before / after] = tokens
        gain = f"{max(gains):.2f}x at {gains[max(gains)]} tokens" if gains else "none"
        table.add_row(route, bands(untuned, route), bands(tuned, route), gain)
    return table
