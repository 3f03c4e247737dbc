"""Time each op and the whole step, beside the installed vendor kernels and the hardware's floor."""

import argparse
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
from rich.console import Console

from mla_dispatch.bench import grids, tables
from mla_dispatch.bench.compiling import compile_in_parallel
from mla_dispatch.bench.progress import measure_with_progress
from mla_dispatch.bench.results import Report, merge
from mla_dispatch.bench.runner import Runner, Settings
from mla_dispatch.cli.arguments import positive_int
from mla_dispatch.errors import ConfigError
from mla_dispatch.matrix.options import Options
from mla_dispatch.probing.gpu import resolve_device
from mla_dispatch.probing.machine import probe
from mla_dispatch.runtime.planner import Request
from mla_dispatch.spec import ModelSpec

GPU_TOPK = 2048
CPU_TOPK = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--suites", nargs="+", choices=grids.SUITES, default=grids.SUITES, metavar="SUITE", help="of %(choices)s")
    add(
        "--cells",
        nargs="+",
        default=[],
        metavar="AXIS=VALUES",
        help=f"replace a grid's values, as in heads=8,16 context=32K; the axes are {', '.join(grids.AXES)}",
    )
    add("--skip", nargs="+", default=[], metavar="NAME", help="contenders to leave out, as in 'bare-flashinfer*'")
    add("--torch", action="store_true", help="time the torch fallback in every cell")
    add("--repeats", type=positive_int, default=Settings.repeats, help="replays of each graph (default: %(default)s)")
    add("--compile-only", action="store_true", help="fill the kernel caches: run and check each contender, untimed")
    add("--jobs", type=positive_int, default=1, metavar="N", help="compile in N processes first (default: as needed)")
    add("--device", help="cpu, cuda or cuda:N (default: the current GPU, if any)")
    add("--out", type=Path, default=Path("bench-results"), help="folder for the results (default: %(default)s)")
    add(
        "--from", dest="saved", nargs="+", type=Path, metavar="JSON", help="merge and render saved results; run nothing"
    )


def run(args: argparse.Namespace) -> int:
    console = Console(highlight=False)
    report = merge([Report.load(path) for path in args.saved]) if args.saved else _measure(args, console)
    if not args.compile_only:
        _render(report, args.out, console)
    faults = [f"{entry.name} on `{result.cell}`" for result in report.results for entry in result.faults]
    if faults:
        console.print(f"{len(faults)} failed or gave a wrong answer, first {faults[0]}", style="red", markup=False)
    return 1 if faults else 0


def _measure(args: argparse.Namespace, console: Console) -> Report:
    device = resolve_device(args.device)
    tiny = device.type == "cpu"
    cells = grids.cells_of(args.suites, grids.parse_axes(args.cells), tiny)
    if not args.compile_only:
        _make_folder(args.out)
    request, environment = usual_request(tiny), probe(device)
    torch.manual_seed(0)
    settings = Settings(args.repeats, args.torch, args.compile_only, args.skip)
    if args.jobs > 1:
        console.print(f"Compiling in up to {args.jobs} processes.")
        compile_in_parallel(request, device, settings, cells, args.jobs)
    runner = Runner(request, device, environment, settings)
    report = Report(environment=environment, rates=runner.rates)
    for result in measure_with_progress(runner, cells, console):
        report = report.model_copy(update={"results": (*report.results, result)})
        if not args.compile_only:
            report.save(args.out / "results.json")
    return report


def usual_request(tiny: bool) -> Request:
    """DeepSeek-V3.2 on one of eight ranks."""
    spec = ModelSpec(num_heads=16, index_heads=64, topk=CPU_TOPK if tiny else GPU_TOPK, softmax_scale=0.1352)
    return Request(spec, Options.from_arguments(), "fp8", max_context=512 if tiny else grids.TABLE_WIDTH)


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "results.md").touch()
    except OSError as error:
        raise ConfigError(f"cannot write to {folder} ({error.strerror}); name another folder with --out") from error


def _render(report: Report, folder: Path, console: Console) -> None:
    _make_folder(folder)
    report.save(folder / "results.json")
    (folder / "results.md").write_text(tables.to_markdown(report), encoding="utf-8")
    tables.show(report, console)
    written = ["results.json", "results.md"]
    picture = folder / "results.png"
    picture.unlink(missing_ok=True)  # an earlier run's would pass for this one's
    if find_spec("matplotlib") is None:
        console.print("For the plot, run pip install matplotlib, then run this again with --from.", markup=False)
    elif import_module("mla_dispatch.bench.plot").draw(report, picture):
        written.append(picture.name)
    console.print(f"Wrote {', '.join(written)} in {folder}", markup=False, soft_wrap=True)
