"""Fills the compilers' caches on disk from several processes, so that the timed run only loads."""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import torch

from mla_dispatch.bench.results import Cell
from mla_dispatch.bench.runner import Runner, Settings
from mla_dispatch.probing.machine import probe
from mla_dispatch.runtime.planner import Request

SHORT_CONTEXT = 4096
KERNEL_AXES = ("op", "cache", "heads", "index_heads", "topk")  # cells that agree on these share most of their kernels


def compile_in_parallel(
    request: Request, device: torch.device, settings: Settings, cells: Sequence[Cell], jobs: int
) -> None:
    """What fails here fails again in the timed run, which reports it."""
    groups: dict[tuple[object, ...], dict[str, Cell]] = {}
    for cell in map(shortened, cells):
        groups.setdefault((cell.suite, *map(cell.shape.get, KERNEL_AXES)), {})[str(cell)] = cell
    # Each process takes every so-manyth group, since a runner's start costs more than an uneven share does.
    ordered = [list(group.values()) for group in groups.values()]
    shares = [[cell for group in ordered[first::jobs] for cell in group] for first in range(min(jobs, len(ordered)))]
    with ProcessPoolExecutor(len(shares), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(_compile, request, device, replace(settings, compile_only=True)), shares))


def shortened(cell: Cell) -> Cell:
    """Kernels are chosen by the table's width, and not by lengths, which lie on the device. Short ones save memory."""
    if "context" not in cell.shape:
        return cell
    context = min(cell.size("context"), max(SHORT_CONTEXT, cell.new_tokens))
    return cell.model_copy(update={"shape": {**cell.shape, "context": context, "width": cell.width}})


def _compile(request: Request, device: torch.device, settings: Settings, cells: Sequence[Cell]) -> None:
    runner = Runner(request, device, probe(device), settings)
    for cell in cells:
        runner.measure(cell)
