"""The report, for a terminal."""

from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from mla_dispatch.cli.doctor.report import Report
from mla_dispatch.errors import printable
from mla_dispatch.facts import ROUTES
from mla_dispatch.matrix.explain import chosen_kernels
from mla_dispatch.matrix.names import LAST_RESORT
from mla_dispatch.probing.environment import READ_FROM_SOURCE, SUPPOSED, Environment, Gpu, Library

Row = tuple[str | Text, ...]

UNWRAPPED = 100_000
STATUS_STYLES = {"ok": "green", "absent": "dim", "broken": "red", "unsupported": "yellow"}
CHECKED = {
    "ran": "ran on this architecture",
    "compiled": "compiled for it, never run",
    "contract": "call checked, never run",
    "unchecked": "unchecked",
}
OUTCOMES = {True: Text("passed", "green"), False: Text("failed", "red"), None: Text("unknown", "yellow")}


def print_report(report: Report, verbose: bool) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:  # in a file or a pipe, a reason stays on one line where grep can find it
        console.width = UNWRAPPED
    environment = report.decision.environment
    origin = " (supposed)" if environment.supposed else " (recorded)" if report.recording else ""
    _section(console, f"Machine{origin}", _machine(environment))
    _section(console, "Libraries", _libraries(report))
    _section(console, "Plan", _plan(report))
    _section(console, "Kernels", _kernels(report))
    _section(console, "Passed over", _passed_over(report, verbose))
    _section(console, "Against the reference", ((o.rule, OUTCOMES[o.passed], o.detail) for o in report.outcomes or ()))
    _fixes(report, console)
    for warning in report.warnings:
        console.print(Text.assemble(("Warning: ", "bold yellow"), printable(warning)), soft_wrap=True)
    console.print(_shown(_conclusion(report)), soft_wrap=True)


def _shown(cell: str | Text) -> Text:
    text = str(cell)
    return cell if isinstance(cell, Text) and text.isprintable() else Text(printable(text))


def _section(console: Console, title: str, rows: Iterable[Row]) -> None:
    rows = list(rows)
    if not rows:
        return
    table = Table.grid(padding=(0, 2))
    for _ in rows[0][1:]:
        table.add_column(no_wrap=console.width >= 80, overflow="fold")
    table.add_column(overflow="fold")
    above = None
    for first, *rest in rows:
        table.add_row(*map(_shown, ("" if first == above else first, *rest)))
        above = first
    console.print(title, style="bold")
    for segments in console.render_lines(table, console.options.update_width(console.width - 2), pad=False):
        line = Text.assemble("  ", *(Text(segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)
    console.print()


def _machine(environment: Environment) -> Iterator[Row]:
    tools, gpu = environment.toolchain, environment.gpu
    yield "device", _gpu(gpu, environment.supposed) if gpu else "CPU"
    others = [other for other in environment.gpus if gpu and other.index != gpu.index]
    alike = [other for other in others if gpu and (other.name, other.sm_count) == (gpu.name, gpu.sm_count)]
    if alike:
        yield "other GPUs", Text(f"{len(alike)} more of the same", "dim")
    yield from (("other GPUs", Text(_gpu(other), "yellow")) for other in others if other not in alike)
    built_for = f"built for CUDA {tools.torch_cuda}" if tools.torch_cuda else "built without CUDA"
    if environment.supposed and "+cpu" in (tools.torch or ""):
        built_for = f"as if {built_for}"
    yield "torch", f"{tools.torch}, {built_for}, on Python {tools.python}"
    driver = tools.driver and f"{tools.driver} (runs CUDA up to {tools.driver_cuda})"
    found = {"driver": driver, "nvcc": tools.nvcc, "Triton's ptxas": tools.ptxas}
    yield "tools", ", ".join(f"{name} {version or 'not found'}" for name, version in found.items())


def _gpu(gpu: Gpu, supposed: bool = False) -> str:
    parts = [f"cuda:{gpu.index} {gpu.name}", f"SM{gpu.real_sm}", *[f"{gpu.sm_count} SMs"] * (not supposed)]
    if gpu.memory:
        parts.append(f"{gpu.memory / 2**30:.0f} GiB")
    parts.append(f"{gpu.shared_memory // 1024} KiB shared")
    if gpu.mig:
        parts.append("a MIG instance")
    if gpu.nvml_index not in (None, gpu.index):
        parts.append(f"GPU {gpu.nvml_index} in nvidia-smi")
    return ", ".join(parts)


def _libraries(report: Report) -> Iterator[Row]:
    environment = report.decision.environment
    for library in environment.libraries:
        yield library.backend, Text(library.status, STATUS_STYLES[library.status]), _build(library)
    for backend, origin in report.question.disabled.items():
        yield backend, Text("disabled", "yellow"), f"by {origin}"
    for engine in environment.engines:
        yield engine, "engine", f"{environment.installed[engine]} pins its libraries, so no install is advised"
    if report.vllm:
        yield "vllm", "plugin", report.vllm


def _build(library: Library) -> str:
    if library.status == "absent":
        return ""
    if SUPPOSED in library.features:
        return "supposed, as a CUDA build of torch brings it"
    name = " ".join(filter(None, (library.distribution, library.version, f"({library.module})")))
    if READ_FROM_SOURCE in library.features:
        return f"{name}, read from its source and not loaded"
    return f"{name}: {library.error}" if library.error else name


def _plan(report: Report) -> Iterator[Row]:
    decision, question = report.decision, report.question
    problem, spec = decision.problem, question.spec
    geometry = f"{spec.num_heads} heads, {spec.index_heads} index heads, topk {spec.topk}"
    yield "model", f"{question.model} at tp {question.tp}: {geometry}"
    yield "cache", f"{problem.cache_format} ({report.cache_format_reason}), {problem.index_format} indexer"
    yield "limits", f"{problem.max_tokens:,} tokens, {problem.max_context:,} of context, pages of {problem.page_size}"
    yield "CUDA graphs", Text("yes", "green") if decision.cudagraph else Text("no", "yellow")


def _kernels(report: Report) -> Iterator[Row]:
    decision = report.decision
    for route, tokens, band in chosen_kernels(decision):
        rule = band.rule
        if report.is_verified(ROUTES[route][0], band.candidate):
            checked = Text("verified here", "green")
        else:
            level = rule.checked_on(decision.sm)
            checked = Text(CHECKED[level], "" if level == "ran" else "yellow")
        if band.tuned:
            checked.append(", tuned")
        yield route, tokens, Text(rule.id, "yellow" if rule.backend == LAST_RESORT else "cyan"), checked
    for op in decision.unserved:
        yield op, "", Text("none", "bold red"), ""


def _passed_over(report: Report, verbose: bool) -> Iterator[Row]:
    """What could be fixed stands out from the rest."""
    rejected = report.decision.rejected
    shown = [entry for entry in rejected if verbose or not entry.routine]
    for entry in shown:
        style = "yellow" if entry.fix else "" if entry.op in report.decision.unserved else "dim"
        yield entry.op, Text(entry.rule, style), Text(entry.reason, style)
    if hidden := len(rejected) - len(shown):
        yield "", Text(f"{hidden} more", "dim"), Text("slower, or for other devices; --verbose lists them", "dim")


def _fixes(report: Report, console: Console) -> None:
    rules: dict[str, list[str]] = {}
    for entry in report.decision.rejected:
        if entry.fix:
            rules.setdefault(entry.fix, []).append(entry.rule)
    if rules:
        console.print("For more candidates", style="bold")
        for fix, names in rules.items():  # never wrapped, so that a command can be copied
            console.print(
                _shown(Text.assemble("  ", (fix, "cyan"), (f"  # {', '.join(names)}", "dim"))), soft_wrap=True
            )
        console.print()


def _conclusion(report: Report) -> Text:
    decision = report.decision
    if faults := report.faults:
        fallback = "" if decision.unserved or report.question.strict else " md.plan will use the kernels listed above."
        return Text.assemble(("Not ready: ", "bold red"), "; ".join(faults), ".", fallback)
    where = f"SM{decision.sm}" if decision.sm else "the CPU"
    text = Text.assemble(("Ready: ", "bold green"), f"every op has a kernel on {where}.")
    if fatal := dict.fromkeys(library.backend for library in report.fatal_libraries):
        text.append(f" First set MLA_DISPATCH_DISABLE={','.join(fatal)}.", "bold yellow")
    verified = all(report.is_verified(ROUTES[route][0], band.candidate) for route, _, band in chosen_kernels(decision))
    if decision.sm and not verified:
        elsewhere = report.recording or decision.environment.supposed
        text.append(f" Nothing was launched; --verify{' on that GPU' if elsewhere else ''} does that.")
    return text
