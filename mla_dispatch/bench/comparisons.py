"""A report in a few lines: speeds against the peers, and what each option costs."""

import statistics
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from mla_dispatch.bench.results import Report, Result

# (the time to compare with, ours). A cell without the first is left out; one without the second is counted as missing.
Times = Callable[[Result], tuple[float | None, float | None]]

OP_SUITES = ("attend", "drafts", "v4_attend", "scores", "top_k", "write", "prefill")
CHOICE_MARGIN = 1.05


def plan_and_peer(result: Result) -> tuple[float | None, float | None]:
    return result.peer, result.time_of(result.chosen)


def alone_and_peer(result: Result) -> tuple[float | None, float | None]:
    return result.peer, result.time_of(result.chosen_alone)


def _plan_and_fastest_rule(result: Result) -> tuple[float | None, float | None]:
    return result.fastest("own", "adapter", "torch"), result.time_of(result.chosen)


def _plan_and_baseline(result: Result) -> tuple[float | None, float | None]:
    return result.fastest("baseline"), result.time_of(result.chosen)


def _variant(name: str) -> Times:
    def times(result: Result) -> tuple[float | None, float | None]:
        tried = any(entry.name == name for entry in result.measurements)
        return result.time_of(result.chosen_alone) if tried else None, result.time_of(name)

    return times


class Comparison(NamedTuple):
    what: str
    suites: Collection[str]
    where: Mapping[str, Collection[int | str | None]] = {}
    against: str = "the fastest peer"
    times: Times = plan_and_peer

    def covers(self, result: Result) -> bool:
        shape = result.cell.shape
        return result.cell.suite in self.suites and all(shape.get(axis) in self.where[axis] for axis in self.where)


EQUAL = [None, "equal"]
COMPARISONS = (
    *(Comparison(f"step, {n} heads", ["step"], {"heads": [n], "lengths": EQUAL}) for n in (8, 16, 128)),
    Comparison("step, mixed lengths", ["step"], {"lengths": ["mixed"]}),
    *(
        Comparison(f"attend, fp8, {n} heads", ["attend"], {"cache": ["fp8"], "heads": [n]})
        for n in (8, 16, 32, 64, 128)
    ),
    Comparison("attend, bf16", ["attend"], {"cache": ["bf16"]}),
    Comparison("attend, drafts that share picks", ["drafts"]),
    Comparison("scores", ["scores"], {"next_n": [1]}),
    Comparison("scores, drafts", ["scores"], {"next_n": range(2, 9)}),
    Comparison("top_k", ["top_k"], {"scores": [None, "normal"], "lengths": EQUAL}),
    Comparison("top_k, offset scores", ["top_k"], {"scores": ["offset"], "lengths": EQUAL}),
    Comparison("top_k, mixed lengths", ["top_k"], {"lengths": ["mixed"]}),
    Comparison("select", ["select"]),
    *(Comparison(f"prompt {op}", ["prefill"], {"op": [op]}) for op in ("select", "scores", "top_k")),
    *(
        Comparison(f"prompt attend, {cache}, {n} heads", ["prefill"], {"cache": [cache], "heads": [n]})
        for cache in ("fp8", "bf16")
        for n in (16, 128)
    ),
    Comparison("V4 attend, 8 and 16 heads", ["v4_attend"], {"heads": [8, 16]}),
    Comparison("V4 attend, 64 and 128 heads", ["v4_attend"], {"heads": [64, 128]}),
    Comparison("V4 step", ["v4_step"]),
    Comparison("select, wide table", ["lengths"], {"op": ["select"]}, "a narrow table", _plan_and_baseline),
    Comparison("top_k, one long row", ["lengths"], {"op": ["top_k"]}, "the rows apart", _plan_and_baseline),
    Comparison(
        "step, batch-invariant, from 8 requests",
        ["step"],
        {"requests": range(8, 1 << 16)},
        "our kernels",
        _variant("plan-invariant"),
    ),
    *(
        Comparison(f"step, {what}", ["step"], {"heads": [8, 16], "lengths": EQUAL}, "our kernels", _variant(name))
        for what, name in {
            "as SM80": "plan-as-sm80",
            "as SM89": "plan-as-sm89",
            "as SM120": "plan-as-sm120",
            "Triton only": "plan-triton",
        }.items()
    ),
    Comparison("the plan's choice", OP_SUITES, {}, "the fastest rule", _plan_and_fastest_rule),
    Comparison("host store and load", ["host"], {}, "a pinned copy", _plan_and_baseline),
)


class Standing(NamedTuple):
    what: str
    against: str
    cells: str
    mean: str
    worst: str


def standings(report: Report) -> list[Standing]:
    """A row for each comparison that the report has cells for, and another where it differs with no vendor library."""
    rows = []
    for comparison in COMPARISONS:
        results = [result for result in report.results if comparison.covers(result)]
        rows.append(_speed(comparison, results))
        if comparison.times is plan_and_peer and any(_differs_alone(result) for result in results):
            rows.append(_speed(comparison._replace(what="the same, alone", times=alone_and_peer), results))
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


def _differs_alone(result: Result) -> bool:
    return result.chosen_alone not in (None, result.chosen)


def _pairs(times: Times, results: list[Result]) -> tuple[list[tuple[float, float]], str]:
    """The cells that have both times, and their count in words: none if no cell has a time to compare with."""
    compared = [(theirs, ours) for theirs, ours in map(times, results) if theirs]
    pairs = [(theirs, ours) for theirs, ours in compared if ours]
    return pairs, f"{len(pairs)} of {len(compared)}" if len(pairs) < len(compared) else str(len(pairs) or "")


def _speed(comparison: Comparison, results: list[Result]) -> Standing | None:
    pairs, cells = _pairs(comparison.times, results)
    speeds = [theirs / ours for theirs, ours in pairs]
    figures = (f"{statistics.geometric_mean(speeds):.2f}x", f"{min(speeds):.2f}x") if speeds else ("", "")
    return Standing(comparison.what, comparison.against, cells, *figures) if cells else None


def _python_cost(results: list[Result]) -> Standing | None:
    pairs, cells = _pairs(_plan_and_baseline, results)
    if not pairs:
        return None
    costs = [ours - launch for launch, ours in pairs]
    return Standing("an eager call", "its launch", cells, f"{statistics.mean(costs):+.1f} µs", f"{max(costs):+.1f} µs")
