"""Lays a report out as tables, for the terminal and as Markdown."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mla_dispatch.bench import comparisons
from mla_dispatch.bench.grids import SUITES, K, M
from mla_dispatch.bench.results import COLUMN_AXES, Cell, Report, Result

STRONG = "**"
PHRASES = {
    "cache": "{} cache",
    "query": "{} query",
    "heads": "{} heads",
    "index_heads": "{} index heads",
    "next_n": "next_n {}",
    "requests": "batch of {}",
    "context": "context {}",
    "layers": "{} layers",
    "tokens": "{} tokens",
    "topk": "topk {}",
    "width": "tables {} wide",
    "shared": "{}% of picks shared",
    "scores": "{} scores",
    "lengths": "{} lengths",
}
LEGEND = (
    'Speeds are the other time over ours, so above 1x we are faster. "Alone" is what a plan runs with no vendor '
    "library. Times are in microseconds, and the plan's choice is bold."
)


@dataclass(frozen=True)
class Sheet:
    title: str
    header: list[str]
    sections: list[list[list[str]]]
    labels: int  # how many of the columns are text


def short(value: int | str) -> str:
    if isinstance(value, str) or value % K:
        return str(value)
    return f"{value // K}K" if value % M else f"{value // M}M"


def column_of(cell: Cell) -> str:
    values = [cell.shape[axis] for axis in COLUMN_AXES[cell.suite]]
    return ("x" if isinstance(values[0], int) else " ").join(map(short, values))


def describe(cell: Cell, axes: Iterable[str]) -> str:
    return ", ".join(PHRASES.get(axis, "{}").format(short(cell.shape[axis])) for axis in axes if axis in cell.shape)


def setting(report: Report) -> str:
    """The hardware, the builds and the rates behind the floors."""
    environment = report.environment
    builds = [
        f"{entry.distribution or entry.module} {entry.version}" for entry in environment.libraries if entry.version
    ]
    text = ", ".join([report.device, f"torch {environment.toolchain.torch}", *dict.fromkeys(builds)])
    if rates := report.rates:
        return (
            f"{text}. Floors use the rates measured there: {rates.bytes / 1e12:.2f} TB/s, "
            f"{rates.bf16_flops / 1e12:.0f} bf16 and {rates.fp8_flops / 1e12:.0f} FP8 TFLOP/s."
        )
    return f"{text}. These tiny shapes only show that the benchmark works."


def to_markdown(report: Report) -> str:
    lines = [setting(report), "", LEGEND]
    for sheet in _sheets(report):
        rule = ["---"] * sheet.labels + ["--:"] * (len(sheet.header) - sheet.labels)
        rows = [sheet.header, rule, *(row for section in sheet.sections for row in section)]
        lines += ["", f"### {sheet.title}", ""]
        lines += ["| " + " | ".join(text.replace("|", "\\|") for text in row) + " |" for row in rows]
    return "\n".join(lines) + "\n"


def show(report: Report, console: Console) -> None:
    """The summary comes last, where the eye is."""
    for sheet in sorted(_sheets(report), key=lambda sheet: sheet.title == "Summary"):
        table = Table(title=sheet.title, title_justify="left", title_style="bold", box=box.HORIZONTALS)
        for number, name in enumerate(sheet.header):
            table.add_column(name, justify="left" if number < sheet.labels else "right", overflow="fold")
        for section in sheet.sections:
            for row in section:
                table.add_row(*map(_styled, row))
            table.add_section()
        console.print(table)
    console.print(f"{LEGEND}\n{setting(report)}", markup=False)


def _styled(text: str) -> Text:
    plain = text.strip(STRONG)
    colour = "red" if plain in ("wrong", "failed") else ""
    return Text(plain, style=f"bold {colour}" if text.startswith(STRONG) else colour)


def _sheets(report: Report) -> Iterator[Sheet]:
    if summary := [list(row) for row in comparisons.standings(report)]:
        yield Sheet("Summary", ["what", "against", "cells", "mean", "worst"], [summary], 2)
    yield from (_suite_sheet(suite, results) for suite in SUITES if (results := report.suite(suite)))
    if slow := comparisons.slow_choices(report):
        yield Sheet("Where another rule was faster", ["cell", "the plan's", "the fastest", "by"], [slow], 3)
    problems: dict[tuple[str, str], list[Cell]] = {}
    for result in report.results:
        for entry in result.measurements:
            if entry.status != "ok":
                problems.setdefault((entry.name, entry.detail), []).append(result.cell)
    if problems:
        rows = [[name, detail, str(cells[0]), str(len(cells))] for (name, detail), cells in problems.items()]
        yield Sheet("Not timed", ["contender", "why", "first in", "cells"], [rows], 3)


def _suite_sheet(suite: str, results: list[Result]) -> Sheet:
    across = COLUMN_AXES[suite]
    others = list(dict.fromkeys(axis for result in results for axis in result.cell.shape if axis not in across))
    varying = [axis for axis in others if len({result.cell.shape.get(axis) for result in results}) > 1]
    fixed = describe(results[0].cell, [axis for axis in others if axis not in varying])
    ordered = sorted(results, key=lambda result: [result.cell.shape[axis] for axis in across])
    columns = list(dict.fromkeys(column_of(result.cell) for result in ordered))
    groups: dict[str, dict[str, Result]] = {}
    for result in results:
        groups.setdefault(describe(result.cell, varying), {})[column_of(result.cell)] = result
    sections = [list(_rows([group.get(column) for column in columns])) for group in groups.values()]
    header = [" x ".join(across), *columns]
    if varying:
        header.insert(0, "")
        for label, section in zip(groups, sections, strict=True):
            for number, row in enumerate(section):
                row.insert(0, "" if number else label)
    return Sheet(f"{suite}: {fixed}" if fixed else suite, header, sections, len(header) - len(columns))


def _rows(results: list[Result | None]) -> Iterator[list[str]]:
    def row(label: str, text: Callable[[Result], str]) -> list[str]:
        return [label, *(text(result) if result else "" for result in results)]

    present = [result for result in results if result]
    names = dict.fromkeys(entry.name for result in present for entry in result.measurements)
    rows = [row(name, partial(_time, name)) for name in names]
    rows.append(row("floor", lambda result: _figure(result.floor)))
    rows.append(row("speed against the peer", partial(_speed, comparisons.plan_and_peer)))
    if any(result.chosen_alone not in (None, result.chosen) for result in present):
        rows.append(row("the same, alone", partial(_speed, comparisons.alone_and_peer)))
    rows.append(row("the plan's GB/s", _bandwidth))
    return (texts for texts in rows if any(texts[1:]))


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}" if value < 100 else f"{value:,.0f}"


def _time(name: str, result: Result) -> str:
    entry = next((entry for entry in result.measurements if entry.name == name), None)
    if entry is None:
        return ""
    text = _figure(entry.microseconds) or entry.status
    return f"{STRONG}{text}{STRONG}" if name == result.chosen else text


def _speed(times: comparisons.Times, result: Result) -> str:
    theirs, ours = times(result)
    return f"{theirs / ours:.2f}x" if theirs and ours else ""


def _bandwidth(result: Result) -> str:
    microseconds = result.time_of(result.chosen)
    return _figure(result.bytes / microseconds / 1000) if microseconds and result.cell.suite == "host" else ""
