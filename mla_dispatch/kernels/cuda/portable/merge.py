"""Joins the parts of split rows, for the attention kernels."""

import functools
from collections.abc import Callable

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.kernels.cuda.build import Program
from mla_dispatch.kernels.cuda.launch import load
from mla_dispatch.kernels.variant import Variant
from mla_dispatch.ops.binding import Binding
from mla_dispatch.probing.environment import Gpu

ARGUMENTS = (
    "parts:pointer summaries:pointer out:pointer lse:pointer sink:pointer rows:i32 heads:i32 splits:i32 lanes:i32"
)

# One part, as parts.cuh lays it out.
VALUE_BYTES = 1024
PART_BYTES = VALUE_BYTES + 32

MOST_SPLITS = 32
ROW_CHUNKS = 64
MOST_PARTS_EACH = 8
FEW_THREADS = 2048
# The merge uses no shared memory. Asking for some keeps its blocks from crowding onto the first SMs that fall idle.
SMALL, LARGE = (Program("portable/merge.cu", ARGUMENTS, threads, 48 * 1024) for threads in (64, 256))


def plan_merge(rows: int, splits: int, sm_count: int) -> tuple[Program, int, int]:
    """Also gives the blocks, and the threads that share the parts of one chunk of a row."""
    lanes = 1 << ((splits - 1) // MOST_PARTS_EACH).bit_length()
    # Never from one lane: batch-invariant plans have so few parts, and their order must not depend on the rows.
    if lanes > 1 and rows * ROW_CHUNKS * lanes <= FEW_THREADS:
        lanes *= 2
    threads = rows * ROW_CHUNKS * lanes
    program = SMALL if threads <= 2 * sm_count * SMALL.threads else LARGE
    return program, ceil_div(threads, program.threads), lanes


def variants(gpu: Gpu) -> list[Variant]:
    return [Variant(SMALL)]


def merger(binding: Binding) -> Callable[..., None]:
    assert binding.gpu is not None
    sm_count, heads = binding.gpu.sm_count, binding.problem.spec.num_heads
    kernels = {program.threads: load(program, binding) for program in (SMALL, LARGE)}
    planned = functools.cache(plan_merge)

    def run(rows: int, splits: int, **addresses: int) -> None:
        program, blocks, lanes = planned(rows, splits, sm_count)
        kernels[program.threads](blocks, rows=rows, heads=heads, splits=splits, lanes=lanes, **addresses)

    return run
