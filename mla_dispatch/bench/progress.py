"""Shows a run as it goes."""

from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from mla_dispatch.bench.results import Cell, Result
from mla_dispatch.bench.runner import Runner


def measure_with_progress(runner: Runner, cells: Sequence[Cell], console: Console) -> Iterator[Result]:
    """A line for each cell, so that a log is of use even if the run is cut short."""
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=len(cells))
        for cell in cells:

            def announce(name: str, cell: Cell = cell) -> None:
                building = " (may build for minutes the first time)" if "flashinfer" in name else ""
                progress.update(task, description=f"{cell}: {name}{building}")

            result = runner.measure(cell, announce)
            console.print(_line(result), soft_wrap=True)
            progress.advance(task)
            yield result


def _line(result: Result) -> Text:
    line = Text(f"{result.cell}:", style="dim")
    for entry in result.measurements:
        if entry.status != "ok":
            line.append(f"  {entry.name} {entry.status.upper()} ({entry.detail})", style="not dim red")
        else:
            line.append(f"  {entry.name} " + (f"{entry.microseconds:.1f}" if entry.microseconds else "ok"))
    return line
