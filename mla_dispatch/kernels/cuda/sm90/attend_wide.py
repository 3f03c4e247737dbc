"""Attention on wgmma, for 64 heads a block."""

from dataclasses import replace

from torch import Tensor

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.facts import BF16, FP8_DS_MLA
from mla_dispatch.kernels.cuda.build import Program
from mla_dispatch.kernels.cuda.common import attention
from mla_dispatch.kernels.cuda.sm90 import unpack
from mla_dispatch.kernels.variant import Variant
from mla_dispatch.ops.attend import Attend, AttendArgs
from mla_dispatch.ops.binding import Binding
from mla_dispatch.probing.environment import Gpu
from mla_dispatch.problem import CacheTraits, Problem

HEADS, KEYS = 64, 64
# A large batch converts its FP8 rows once, where that spares many conversions. A read is one of a row by a block.
FEWEST_READS = 1 << 21
READS_PER_COPY = 32
MOST_COPIED_BYTES = 160 << 20


def tiling(problem: Problem) -> attention.Tiling:
    is_bf16 = problem.kv_layout.name == BF16
    source, threads, stages = ("sm90/attend_wide.cu", 384, 2) if is_bf16 else ("sm90/attend_wide_fp8.cu", 512, 3)
    defines = attention.cache_defines(problem, STAGES=stages)
    shared_bytes = attention.ROOMY_SHARED_MEMORY
    program = Program(source, attention.ARGUMENTS, threads, shared_bytes, defines, harmless_spill_bytes=8)
    pace = attention.MEMORY_BOUND_PACE if is_bf16 and problem.spec.num_heads <= HEADS else 1
    return attention.Tiling(program, HEADS, KEYS, pace, persistent=True)


def variants(gpu: Gpu) -> list[Variant]:
    return [Variant(tiling(problem).program, problem) for problem in attention.example_caches(BF16)]


def _may_convert_first(problem: Problem) -> bool:
    if problem.deterministic:  # whether the copies fit depends on where the pages lie, and the ways round differently
        return False
    most_reads = problem.max_tokens * problem.spec.slot_width * ceil_div(problem.spec.num_heads, HEADS)
    return problem.kv_layout.name == FP8_DS_MLA and not problem.window and most_reads >= FEWEST_READS


def bind(binding: Binding) -> Attend:
    problem = binding.problem
    direct = attention.launcher(binding, tiling(problem))
    if not _may_convert_first(problem):
        return attention.with_results(binding, direct)

    in_bf16 = replace(problem, cache_format=BF16, traits=CacheTraits())
    on_copies = attention.launcher(replace(binding, problem=in_bf16), tiling(in_bf16))
    convert = unpack.unpacker(binding)
    groups, most_rows = ceil_div(problem.spec.num_heads, HEADS), MOST_COPIED_BYTES // in_bf16.row_bytes

    def attend_into(args: AttendArgs, out: Tensor, lse: Tensor | None) -> None:
        """Only the device knows how many rows the lists name, so both ways are launched, and one does nothing."""
        reads = args.slots.numel() * groups
        if reads < FEWEST_READS or args.kv.shape[0] * args.kv.shape[1] > unpack.MOST_SLOTS:
            return direct(args, out, lse)
        copies = convert(args.kv, args.slots, min(most_rows, reads // READS_PER_COPY))
        direct(args, out, lse, copies.overflows)
        return on_copies(replace(args, kv=copies.kv, slots=copies.slots), out, lse, copies.fits)

    return attention.with_results(binding, attend_into)
