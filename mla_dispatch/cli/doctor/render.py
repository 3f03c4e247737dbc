"""The report, for a terminal."""

from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from mla_dispatch.cli.doctor.report import Report, is_verified
from mla_dispatch.errors import printable
from mla_dispatch.facts import OPS, ROUTES
from mla_dispatch.matrix.decision import Decision, Rejection
from mla_dispatch.matrix.explain import chosen_kernels, describe_geometry
from mla_dispatch.matrix.names import LAST_RESORT
from mla_dispatch.probing.environment import READ_FROM_SOURCE, SUPPOSED, Environment, Gpu, Library

Row = tuple[str | Text, ...]

LAYERS_LISTED = 3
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
    for title, decision in _kernel_sections(report):
        _section(console, title, _kernels(decision))
    _section(console, "Passed over", _passed_over(report, verbose))
    _section(console, "Against the reference", ((o.rule, OUTCOMES[o.passed], o.detail) for o in report.outcomes or ()))
    _fixes(report, console, verbose)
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
    console.print(printable(title), style="bold")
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
    for engine, status in report.plugins.items():
        if engine in environment.engines:
            yield engine, "engine", f"{environment.installed[engine]} pins its libraries, so no install is advised"
        if status:
            yield engine, "plugin", status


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
    question, problem = report.question, report.decision.problem
    geometry = (
        describe_geometry(question.spec) if len(report.decisions) == 1 else f"{len(report.decisions)} kinds of layer"
    )
    yield "model", f"{question.model} at tp {question.tp}: {geometry}"
    yield "cache", f"{problem.cache_format} ({report.cache_format_reason}), {problem.index_format} indexer"
    yield "limits", f"{problem.max_tokens:,} tokens, {problem.max_context:,} of context, pages of {problem.page_size}"
    yield from _memory(report)
    captured = all(decision.cudagraph for decision in report.decisions)
    yield "CUDA graphs", Text("yes", "green") if captured else Text("no", "yellow")


def _memory(report: Report) -> Iterator[Row]:
    if (memory := report.memory) is None:
        yield "memory", "unknown without the model's num_hidden_layers"
        return
    sizes = f"{memory.bytes_per_token:,} bytes a token, {_size(memory.bytes_per_request)} a request"
    yield "memory", f"{sizes}, for {memory.layers} layers on one rank"
    if memory.available_bytes is None:
        yield "memory", Text("--memory 40G says how many requests fit", "dim")
        return
    whole = "" if report.question.memory else ", the whole GPU; give what the weights leave as --memory"
    yield "memory", f"{memory.requests:,} at full context fit in {_size(memory.available_bytes)}{whole}"


def _size(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.2f} MiB"


def _kernel_sections(report: Report) -> Iterator[tuple[str, Decision]]:
    if len(report.decisions) == 1:
        yield "Kernels", report.decision
        return
    for kind, decision in report.kinds:
        layers = ", ".join(map(str, kind.layers[:LAYERS_LISTED]))
        more = f", ... ({len(kind.layers)} in all)" * (len(kind.layers) > LAYERS_LISTED)
        yield f"Kernels for layers {layers}{more}: {kind.name}; {describe_geometry(kind.spec)}", decision


def _kernels(decision: Decision) -> Iterator[Row]:
    for route, tokens, band in chosen_kernels(decision):
        rule = band.rule
        if is_verified(decision, route, band.candidate):
            checked = Text("verified here", "green")
        else:
            level = rule.checked_on(decision.sm)
            checked = Text(CHECKED[level], "" if level == "ran" else "yellow")
        if band.tuned:
            checked.append(", tuned")
        yield route, tokens, Text(rule.id, "yellow" if rule.backend == LAST_RESORT else "cyan"), checked
    for op in decision.unserved:
        yield op, "", Text("none", "bold red"), ""


def _rejections(report: Report) -> list[Rejection]:
    every = dict.fromkeys(entry for decision in report.decisions for entry in decision.rejected)
    return sorted(every, key=lambda entry: OPS.index(entry.op))


def _worth_showing(report: Report) -> list[Rejection]:
    """A line for each better kernel that something stops. Of those that do not take the work, a backend's nearest."""
    unusual = [entry for entry in _rejections(report) if not (entry.routine or entry.outranked)]
    stopped = {entry.rule: entry for entry in unusual if not entry.unsuited}
    nearest = {(e.op, e.backend): e for e in sorted(unusual, key=lambda e: -len(e.reason)) if e.unsuited}
    for entry in stopped.values():
        nearest.pop((entry.op, entry.backend), None)
    for route, bands in report.decision.routes.items():
        for band in bands:
            nearest.pop((ROUTES[route][0], band.rule.backend), None)
    return [entry for entry in unusual if entry in (*stopped.values(), *nearest.values())]


def _passed_over(report: Report, verbose: bool) -> Iterator[Row]:
    """What could be fixed stands out from the rest."""
    rejected = _rejections(report)
    shown = rejected if verbose else _worth_showing(report)
    for entry in shown:
        style = "yellow" if entry.fix else "" if entry.op in report.unserved else "dim"
        yield entry.op, Text(entry.rule, style), Text(entry.reason, style)
    if hidden := len({entry.rule for entry in rejected} - {entry.rule for entry in shown}):
        yield (
            "",
            Text(f"{hidden} more", "dim"),
            Text("slower, or for other devices or caches; --verbose lists them", "dim"),
        )


def _fixes(report: Report, console: Console, verbose: bool) -> None:
    rules: dict[str, dict[str, None]] = {}
    for entry in _rejections(report):
        if entry.fix and (verbose or not entry.outranked):
            rules.setdefault(entry.fix, {})[entry.rule] = None
    if rules:
        console.print("For more candidates", style="bold")
        for fix, names in rules.items():  # never wrapped, so that a command can be copied
            line = Text.assemble("  ", (fix, "cyan"), (f"  # {', '.join(names)}", "dim"))
            if error := max(report.imprecise_rules.get(name, 0) for name in names):
                line.append(f"; its attention may be {error:.0%} off", "yellow")
            console.print(_shown(line), soft_wrap=True)
        console.print()


def _conclusion(report: Report) -> Text:
    decision = report.decision
    if faults := report.faults:
        fallback = "" if report.unserved or report.question.strict else " md.plan will use the kernels listed above."
        return Text.assemble(("Not ready: ", "bold red"), "; ".join(faults), ".", fallback)
    where = f"SM{decision.sm}" if decision.sm else "the CPU"
    text = Text.assemble(("Ready: ", "bold green"), f"every op has a kernel on {where}.")
    if fatal := dict.fromkeys(library.backend for library in report.fatal_libraries):
        text.append(f" First set MLA_DISPATCH_DISABLE={','.join(fatal)}.", "bold yellow")
    verified = all(
        is_verified(each, route, band.candidate) for each in report.decisions for route, _, band in chosen_kernels(each)
    )
    if decision.sm and not verified:
        elsewhere = report.recording or decision.environment.supposed
        text.append(f" Nothing was launched; --verify{' on that GPU' if elsewhere else ''} does that.")
    return text
