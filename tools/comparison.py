"""What the comparisons of an engine with and without its plugin share.

An engine's side is a module with a class `Engine(job)`, which has `score()`, `prefill_ms(length)` and
`decode_ms(requests, context)`. Each side lives in a process of its own, since engines load their plugins once.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import traceback
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from presets import PRESETS, preset_config
from rich.console import Console
from rich.table import Table

NOISE_MARGIN = 2  # how much farther from stock the plugin may be than stock is from itself
CONTROL_MARGIN = 2  # how far beyond that limit a wrong selection must be, for the comparison to prove anything
SCORED_PROMPTS, SCORED_TOKENS = (1000, 3000, 20000), 1000
MIXED_PROMPTS = (17, 64, 65, 700, 2047, 2049, 5000, 9000)
TIMED_PROMPTS = {512: 101, 2048: 101, 8192: 5, 32768: 3, 131000: 1}  # and how often
TIMED_DECODES = ((1, 8192), (8, 32768), (64, 8192), (64, 32768))
LATENT_NORMS = ("kv_a_layernorm", "kv_norm", "compressor.norm")

Results = dict[str, Any]


class Job(NamedTuple):
    plugin: bool
    timed: bool
    model: str
    kv_cache_dtype: str
    options: dict[str, Any]  # the engine's own
    longest: int
    random: bool  # weights
    small: bool  # so that engines share the GPU


class Side:
    """An engine in another process, whose output goes to `log`."""

    start_method = "spawn"

    def __init__(self, environment: dict[str, str], log: Path) -> None:
        self._log, context = log, multiprocessing.get_context(self.start_method)
        self._process = ProcessPoolExecutor(1, context, _enter, (environment, log))

    def start(self, module: str, job: Job) -> None:
        self.run(_start, module, job)

    def ask(self, method: str, *arguments: Any) -> Any:
        return self.run(_ask, method, *arguments)

    def run(self, function: Any, *arguments: Any) -> Any:
        try:
            return self._process.submit(_logged, function, *arguments).result()
        except BrokenExecutor:
            self.close()  # left to the interpreter's exit, it can deadlock
            raise SystemExit(f"an engine failed; see {self._log}") from None

    def close(self) -> None:
        self._process.shutdown()


_engines: list[Any] = []


def _enter(environment: dict[str, str], log: Path) -> None:
    os.environ.update(environment)
    with log.open("w") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)


def _logged(function: Any, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # a failed engine's threads would keep the process


def _start(module: str, job: Job) -> None:
    _engines.append(import_module(module).Engine(job))


def _ask(method: str, *arguments: Any) -> Any:
    return getattr(_engines[0], method)(*arguments)


def randomize(parameters: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Engines' dummy weights are so small that attention is uniform, and no selection would be wrong."""
    for name, weight in parameters:
        if not weight.is_floating_point() or name.endswith("bias"):
            weight.data.zero_()
        elif "sink" in name:  # about as heavy as all of a token's keys
            weight.data.copy_(6 + torch.arange(weight.numel()).view(weight.shape) % 4)
        elif weight.dim() < 2:
            weight.data.fill_(2 if any(norm in name for norm in LATENT_NORMS) else 1)
        else:
            generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
            values = torch.randn(weight.shape, generator=generator, device=weight.device)
            weight.data.copy_(values if "embed" in name else values * weight.shape[-1] ** -0.5)


def spoil_selection(model: torch.nn.Module) -> None:
    """The control: half of each indexer's heads get other queries. Nothing but the picks changes."""
    for name, weight in model.named_parameters():
        if name.endswith("indexer.wq_b.weight"):
            half = weight.data[: len(weight) // 2]
            half.copy_(half.float().flip(0))


def keys_reversed(module: Any) -> AbstractContextManager[Any]:
    """Gives FlashMLA's prefill, as `module` knows it, each token's keys in the opposite order.

    Stock's noise comes from the order of its picks, which changes how it rounds. V4 begins with layers that have only a
    window, whose order is fixed. Without this, stock would repeat even its rounding errors there.
    """
    attend = module.flash_mla_sparse_fwd

    def attend_reversed(*, indices: torch.Tensor, topk_length: torch.Tensor, **others: Any) -> Any:
        places, counts = torch.arange(indices.shape[-1], device=indices.device), topk_length[:, None, None]
        order = torch.where(places < counts, counts - 1 - places, places)
        return attend(indices=indices.gather(2, order), topk_length=topk_length, **others)

    return mock.patch.object(module, "flash_mla_sparse_fwd", attend_reversed)


@contextmanager
def timed_replays() -> Iterator[list[tuple[Any, Any]]]:
    """Gives the events before and after each graph that is replayed meanwhile."""
    replay, spans = torch.cuda.CUDAGraph.replay, list[tuple[Any, Any]]()

    def timed(graph: torch.cuda.CUDAGraph) -> None:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(1_000_000)  # so that the launch is not timed
        start.record()
        replay(graph)
        end.record()
        spans.append((start, end))

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", timed):
        yield spans


def distance(first: list[float], second: list[float]) -> float:
    return statistics.fmean(abs(a - b) for a, b in zip(first, second, strict=True))


def judge(stock: Results, plugin: Results) -> tuple[Table, bool]:
    """Greedy tokens prove little, since stock differs from itself. So both sides score the same text.

    `prompts`, `again` (in other batches and orders) and `control` each have logprobs by the prompt's length. `decoded`
    has those of generated tokens, and those of the same text as a prompt.
    """
    table, agreed = Table("mean |logprob difference|", "plugin", "noise", "control", ""), True
    gaps = {
        length: [distance(scores, other[length]) for other in (plugin["prompts"], stock["again"], stock["control"])]
        for length, scores in stock["prompts"].items()
    }
    longest = max(gaps, key=int)
    least_noise = min(
        noise for length, (_, noise, _) in gaps.items() if int(length) > stock["topk"] or length == longest
    )
    for length, (gap, noise, control) in gaps.items():
        limit = NOISE_MARGIN * max(noise, least_noise)  # stock may repeat itself exactly where nothing is left out
        blind = length == longest and not control > CONTROL_MARGIN * limit
        verdict = "DIFFERS" if not gap <= limit else "PROVES NOTHING" if blind else "agrees"
        table.add_row(f"prompt of {length}, from stock", *(f"{each:.4f}" for each in (gap, noise, control)), verdict)
        agreed &= verdict == "agrees"
    gap, noise = (distance(*side["decoded"]) for side in (plugin, stock))
    same = gap <= NOISE_MARGIN * max(noise, least_noise)
    label = f"decode from its own prefill, {plugin['preemptions']} preemptions"
    table.add_row(label, f"{gap:.4f}", f"{noise:.4f}", "", "agrees" if same else "DIFFERS")
    return table, agreed and same


def measure(sides: list[Side], longest: int) -> Iterable[tuple[str, list[float]]]:
    """Each cell's median for each side. They take turns, since short prompts wait for a host whose speed drifts."""
    cells: list[tuple[str, int, tuple[Any, ...]]] = [
        *((f"decode {n}x{c}", 1, ("decode_ms", n, c)) for n, c in TIMED_DECODES if c <= longest),
        *((f"prefill {n}", times, ("prefill_ms", n)) for n, times in TIMED_PROMPTS.items() if n <= longest),
    ]
    for cell, times, question in cells:
        rounds = [[side.ask(*question) for side in sides] for _ in range(times)]
        yield cell, [statistics.median(each) for each in zip(*rounds, strict=True)]


def speeds(times: dict[str, list[float]]) -> Table:
    table, ratios = Table("ms", "stock", "plugin", "speed"), {cell: a / b for cell, (a, b) in times.items()}
    for cell, pair in times.items():
        table.add_row(cell, *(f"{ms:.3f}" for ms in pair), f"{ratios[cell]:.2f}x")
    for phase in ("decode", "prefill"):
        if some := [ratio for cell, ratio in ratios.items() if cell.startswith(phase)]:
            table.add_row(f"{phase}: mean, worst", "", "", f"{statistics.geometric_mean(some):.2f}x, {min(some):.2f}x")
    return table


def side_environment(switch: str, plugin: bool, route_as: str | None = None) -> dict[str, str]:
    routing = {"MLA_DISPATCH_ROUTE_AS": route_as, "MLA_DISPATCH_DISABLE": "deepgemm,flashmla"} if route_as else {}
    if not plugin:  # stock vLLM has no batch-invariant sparse attention
        return {switch: "0", "VLLM_BATCH_INVARIANT": "0"}
    return {switch: "1"} | routing


def main(description: str, module: str, switch: str) -> int:
    """`module` has the engine's side, and the variable `switch` turns its plugin on."""
    args, console = _arguments(description), Console(markup=False)
    args.out.mkdir(parents=True, exist_ok=True)
    model, small = args.model, args.model in PRESETS
    if small:
        (args.out / "config.json").write_text(json.dumps(preset_config(model, args.heads, args.layers)))
        model = str(args.out)

    def start(plugin: bool, timed: bool) -> Side:
        log = args.out / f"{'time' if timed else 'score'}-{'plugin' if plugin else 'stock'}.log"
        side, random = Side(side_environment(switch, plugin, args.route_as), log), small or args.random_weights
        options = args.options if plugin else args.options | args.stock_options
        side.start(module, Job(plugin, timed, model, args.kv_cache_dtype, options, args.longest, random, small))
        return side

    def score(plugin: bool) -> Results:
        side = start(plugin, timed=False)
        results: Results = side.ask("score")
        side.close()
        return results

    with ThreadPoolExecutor(2 if small else 1) as both:
        table, agreed = judge(*both.map(score, (False, True)))
        console.print(table)
        if args.speed:
            sides = list(both.map(lambda plugin: start(plugin, timed=True), (False, True)))
            console.print(speeds(dict(measure(sides, args.longest))))
    console.print(f"The engines' logs are in {args.out}")
    return 0 if agreed else 1


def _arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help=f"{', '.join(PRESETS)}, or a model as the engine takes it")
    parser.add_argument("--heads", type=int, default=16, help="of a preset")
    parser.add_argument("--layers", type=int, default=3, help="of a preset")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--kv-cache-dtype", default="fp8")
    parser.add_argument("--options", type=json.loads, default={}, help="more of the engine's arguments, as JSON")
    parser.add_argument("--stock-options", type=json.loads, default={}, help="those that differ without the plugin")
    parser.add_argument("--longest", type=int, default=max(TIMED_PROMPTS), help="tokens; longer prompts are left out")
    parser.add_argument("--route-as", help="run the plugin with that card's kernels, and no DeepGEMM or FlashMLA")
    parser.add_argument("--speed", action="store_true", help="two engines must fit on one GPU")
    parser.add_argument("--out", type=Path, help="for the engines' logs (default: a temporary folder)")
    args = parser.parse_args()
    args.out = args.out or Path(tempfile.mkdtemp(prefix="comparison-"))
    return args
