"""A report as one picture: attend's times above, and the other ops' speeds below."""

import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.bench.results import Report, Result
from mla_dispatch.bench.tables import column_of, describe

Series = Callable[[Result], float | None]

INK, MUTED, GRID = "#1f2937", "#6b7280", "#e5e7eb"
PEER = "best vendor kernel, called bare"
OURS = "mla-dispatch"
ALONE = "mla-dispatch, no vendor library"
TRITON = "Triton only"
FLOOR = "hardware floor"
COLOURS = {OURS: "#1d4ed8", ALONE: "#14b8a6", TRITON: "#c4b5fd", PEER: "#ea580c", FLOOR: MUTED}
COLUMNS = 3

# (suite, the shape to draw if the report has it).
PANELS: tuple[tuple[str, Mapping[str, int | str]], ...] = (
    ("attend", {"cache": "fp8", "heads": 16}),
    ("attend", {"cache": "fp8", "heads": 128}),
    ("attend", {"cache": "bf16", "heads": 16}),
    ("scores", {"index_heads": 64, "next_n": 1}),
    ("top_k", {"scores": "normal", "lengths": "equal"}),
    ("step", {"heads": 16, "lengths": "equal"}),
)


def _triton(result: Result) -> float | None:
    times = [entry.microseconds for entry in result.measurements if "triton" in entry.name and entry.microseconds]
    return min(times, default=None)


SERIES: dict[str, Series] = {
    OURS: lambda result: result.time_of(result.chosen),
    ALONE: lambda result: result.time_of(result.chosen_alone),
    TRITON: _triton,
    PEER: lambda result: result.peer,
    FLOOR: lambda result: result.floor,
}


def draw(report: Report, path: Path) -> bool:
    """False if the report has nothing that the picture shows."""
    panels = _panels(report)
    if not panels:
        return False
    columns, rows = min(COLUMNS, len(panels)), ceil_div(len(panels), COLUMNS)
    figure = Figure(figsize=(max(9, 4.8 * columns), 3.7 * rows + 0.9), layout="constrained", dpi=130)
    figure.get_layout_engine().set(h_pad=0.12, w_pad=0.12)  # type: ignore[union-attr, call-arg]
    for number, (title, results) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number)
        as_speeds = results[0].cell.suite != "attend" and all(result.peer for result in results)
        (_draw_speeds if as_speeds else _draw_times)(axes, results)
        _finish(axes, title, results)
    drawn = [name for name in COLOURS if any(SERIES[name](result) for _, results in panels for result in results)]
    handles = [
        Line2D([], [], color=colour, linewidth=1.5 if name == FLOOR else 5, linestyle="--" if name == FLOOR else "-")
        for name, colour in COLOURS.items()
        if name in drawn
    ]
    figure.legend(handles, drawn, loc="outside lower center", ncols=len(COLOURS), frameon=False, labelcolor=INK)
    figure.suptitle(f"Sparse MLA decode on {report.device}", color=INK, fontsize=15, fontweight="bold")
    figure.savefig(path)
    return True


def _panels(report: Report) -> list[tuple[str, list[Result]]]:
    """A suite that lacks the usual shapes is drawn at the first that it has."""
    panels: dict[str, list[Result]] = {}
    for suite, wanted in PANELS:
        results = report.suite(suite)
        first = next((result for result in results if wanted.items() <= result.cell.shape.items()), None)
        if not results or (first is None and any(title.startswith(suite) for title in panels)):
            continue
        cell = (first or results[0]).cell
        fixed = {axis: value for axis, value in cell.shape.items() if axis not in ("tokens", "requests", "context")}
        label = describe(cell, [axis for axis in ("cache", "heads", "index_heads") if axis in fixed])
        alike = [result for result in results if fixed.items() <= result.cell.shape.items()]
        alike.sort(key=lambda result: [result.cell.size(axis) for axis in ("tokens", "requests", "context")])
        panels[f"{suite}: {label}" if label else suite] = alike
    return list(panels.items())


def _draw_times(axes: Any, results: list[Result]) -> None:
    for name, series in reversed(SERIES.items()):
        points = [(place, value) for place, result in enumerate(results) if (value := series(result))]
        style = {"linestyle": "--", "linewidth": 1.2} if name == FLOOR else {"marker": "o", "linewidth": 2}
        if points:
            size = 8 if name == ALONE else 4.5  # so that it shows from under the plan's, where the two agree
            axes.plot(*zip(*points, strict=True), color=COLOURS[name], markersize=size, **style)
    timed = [entry.microseconds for result in results for entry in result.measurements if entry.microseconds]
    axes.set_yscale("log")
    if timed:
        axes.set_ylim(bottom=min(timed) / 2)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.set_ylabel("microseconds (lower is faster)", color=MUTED)


def _draw_speeds(axes: Any, results: list[Result]) -> None:
    names, width = (OURS, ALONE, TRITON), 0.27
    for order, name in enumerate(names):
        places = [place + (order - 1) * width for place in range(len(results))]
        axes.bar(places, [_speed(result, name) for result in results], width, color=COLOURS[name])
    axes.axhline(1, color=COLOURS[PEER], linewidth=2)
    axes.margins(y=0.12)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.set_ylabel("speed over the vendors' (higher is faster)", color=MUTED)


def _speed(result: Result, name: str) -> float:
    ours = SERIES[name](result)
    return result.peer / ours if ours and result.peer else 0.0


def _finish(axes: Any, title: str, results: list[Result]) -> None:
    axes.set_title(title, loc="left", color=INK, fontsize=11, fontweight="bold")
    speeds = [_speed(result, OURS) for result in results]
    if all(speeds):
        mean = f"mean {statistics.geometric_mean(speeds):.2f}x"
        axes.set_title(mean, loc="right", color=COLOURS[OURS], fontsize=11, fontweight="bold")
    by_tokens = results[0].cell.suite == "attend"
    labels = [column_of(result.cell).replace("x", "\n") for result in results]
    axes.set_xticks(range(len(results)), labels)
    axes.set_xlabel("tokens" if by_tokens else "requests, context", color=MUTED)
    axes.tick_params(colors=MUTED, length=0, labelsize=9)
    axes.grid(axis="y", color=GRID)
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(GRID)
