"""The speeds that the project aims for, and how a report stands against them."""

import statistics
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from mla_dispatch.bench.results import Report, Result

# (the time to compare with, ours). A cell without the first is left out; without the second, it is a miss.
Times = Callable[[Result], tuple[float | None, float | None]]

OP_SUITES = ("attend", "scores", "top_k", "write", "prefill")
MOST_PYTHON_MICROSECONDS = 10
CHOICE_MARGIN = 1.05


def plan_and_peer(result: Result) -> tuple[float | None, float | None]:
    return result.peer, result.time_of(result.chosen)


def alone_and_peer(result: Result) -> tuple[float | None, float | None]:
    return result.peer, result.time_of(result.chosen_alone)


def _triton_and_peer(result: Result) -> tuple[float | None, float | None]:
    return result.peer, result.time_of("plan-triton")


def _plan_and_floor(result: Result) -> tuple[float | None, float | None]:
    return result.floor, result.time_of(result.chosen)


def _plan_and_fastest_rule(result: Result) -> tuple[float | None, float | None]:
    return result.fastest("own", "adapter", "torch"), result.time_of(result.chosen)


def plan_and_baseline(result: Result) -> tuple[float | None, float | None]:
    return result.fastest("baseline"), result.time_of(result.chosen)


@dataclass(frozen=True)
class Target:
    what: str
    against: str
    suites: tuple[str, ...]
    times: Times
    where: Mapping[str, Collection[int | str]] = field(default_factory=dict)
    mean: float | None = None  # the least geometric mean
    each: float | None = None  # the least in any cell

    def covers(self, result: Result) -> bool:
        shape = result.cell.shape
        return result.cell.suite in self.suites and all(shape.get(axis) in self.where[axis] for axis in self.where)


NARROW: dict[str, Collection[int | str]] = {"cache": ["fp8"], "heads": [8, 16]}
WIDE: dict[str, Collection[int | str]] = {"cache": ["fp8"], "heads": [64, 128]}
BF16: dict[str, Collection[int | str]] = {"cache": ["bf16"]}
FEW: dict[str, Collection[int | str]] = {"tokens": [1, 8]}
MANY: dict[str, Collection[int | str]] = {"tokens": [128, 256]}
LONG: dict[str, Collection[int | str]] = {"context": [131072], "requests": [1, 8]}
PROMPT: dict[str, Collection[int | str]] = {"op": ["attend"], "heads": [16]}
ATTEND, SCORES, TOP_K, STEP, PREFILL = ("attend",), ("scores",), ("top_k",), ("step",), ("prefill",)

TARGETS = (
    Target("attend, fp8, 8 and 16 heads", "FlashMLA", ATTEND, plan_and_peer, NARROW, mean=1.5, each=1),
    Target("the same, from 128 tokens", "the memory floor", ATTEND, _plan_and_floor, NARROW | MANY, each=0.8),
    Target("attend alone, fp8, 64 and 128 heads", "the best peer", ATTEND, alone_and_peer, WIDE, each=0.7),
    Target("the same, 1 and 8 tokens", "the best peer", ATTEND, alone_and_peer, WIDE | FEW, each=1),
    Target("attend alone, bf16", "the best peer", ATTEND, alone_and_peer, BF16, each=0.7),
    Target("the same, 1 and 8 tokens", "the best peer", ATTEND, alone_and_peer, BF16 | FEW, each=1),
    Target("scores alone", "DeepGEMM", SCORES, alone_and_peer, {"next_n": [1]}, mean=0.9),
    Target("scores alone, 3 and 4 draft tokens", "DeepGEMM", SCORES, alone_and_peer, {"next_n": [3, 4]}, mean=1),
    Target("top_k", "FlashInfer", TOP_K, plan_and_peer, mean=1),
    Target("the same, 128K, 1 and 8 requests", "FlashInfer", TOP_K, plan_and_peer, LONG, each=2),
    Target("step", "the vendors' stack", STEP, plan_and_peer, {"heads": [16]}, mean=1.3),
    Target("step alone", "the vendors' stack", STEP, alone_and_peer, {"heads": [16]}, mean=1),
    Target("step, Triton only", "the vendors' stack", STEP, _triton_and_peer, {"heads": [16]}),
    Target("prefill attend alone, 16 heads", "FlashMLA", PREFILL, alone_and_peer, PROMPT, each=1),
    Target("prefill scores alone", "DeepGEMM", PREFILL, alone_and_peer, {"op": ["scores"]}, each=0.6),
    Target("the plan's choice", "the fastest rule", OP_SUITES, _plan_and_fastest_rule, each=1 / CHOICE_MARGIN),
    Target("host store and load", "a pinned copy", ("host",), plan_and_baseline, each=0.8),
)


@dataclass(frozen=True)
class Standing:
    what: str
    against: str
    cells: str
    mean: str
    worst: str
    goal: str
    met: bool | None


def standings(report: Report) -> list[Standing]:
    """A row for each target that the report has cells for."""
    rows = [_speed(target, [result for result in report.results if target.covers(result)]) for target in TARGETS]
    return [row for row in (*rows, _python_cost(report.suite("dispatch"))) if row]


def slow_choices(report: Report) -> list[list[str]]:
    """[cell, the plan's rule, the fastest rule, its gain] wherever the plan misses the fastest by over the margin."""
    rows = []
    for result in report.results:
        best, chosen = _plan_and_fastest_rule(result)
        if best and chosen and chosen > CHOICE_MARGIN * best:
            name = next(entry.name for entry in reversed(result.measurements) if entry.microseconds == best)
            rows.append([str(result.cell), str(result.chosen), name, f"{chosen / best:.2f}x"])
    return rows


def _pairs(times: Times, results: list[Result]) -> tuple[list[tuple[float, float]], str, bool]:
    compared = [(theirs, ours) for theirs, ours in map(times, results) if theirs]
    pairs = [(theirs, ours) for theirs, ours in compared if ours]
    complete = len(pairs) == len(compared)
    return pairs, str(len(pairs)) if complete else f"{len(pairs)} of {len(compared)}", complete


def _speed(target: Target, results: list[Result]) -> Standing | None:
    pairs, cells, complete = _pairs(target.times, results)
    if complete and not pairs:
        return None
    bounds = {"mean": target.mean, "each": target.each}
    goal = ", ".join(f"{name} {bound:.2g}x" for name, bound in bounds.items() if bound)
    if not pairs:
        return Standing(target.what, target.against, cells, "", "", goal, False if goal else None)
    speeds = [theirs / ours for theirs, ours in pairs]
    mean, worst = statistics.geometric_mean(speeds), min(speeds)
    met = complete and mean >= (target.mean or 0) and worst >= (target.each or 0)
    return Standing(target.what, target.against, cells, f"{mean:.2f}x", f"{worst:.2f}x", goal, met if goal else None)


def _python_cost(results: list[Result]) -> Standing | None:
    pairs, cells, complete = _pairs(plan_and_baseline, results)
    if not pairs:
        return None
    costs = [ours - launch for launch, ours in pairs]
    figures = f"{statistics.mean(costs):+.1f} µs", f"{max(costs):+.1f} µs", f"each +{MOST_PYTHON_MICROSECONDS} µs"
    return Standing("an eager call", "its launch", cells, *figures, complete and max(costs) < MOST_PYTHON_MICROSECONDS)
