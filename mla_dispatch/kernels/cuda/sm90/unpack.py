"""Copies of an FP8 cache's rows in bf16, for a batch that reads each of them many times."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.facts import FP8_DS_MLA
from mla_dispatch.kernels.cuda.build import Program
from mla_dispatch.kernels.cuda.common import attention
from mla_dispatch.kernels.cuda.launch import load
from mla_dispatch.kernels.variant import Variant
from mla_dispatch.ops.binding import Binding
from mla_dispatch.probing.environment import Gpu
from mla_dispatch.problem import Problem

ARGUMENTS = """
    slots:pointer count:i64 kv:pointer page_stride:i64 num_slots:u32 page_size:u32 marks:pointer words:u32 most_runs:u32
    rows:pointer new_slots:pointer outcome:pointer
"""
RUN = 64  # slots that are converted together
MOST_WORDS = 4096  # of marks, a bit for each run
MOST_SLOTS = 32 * MOST_WORDS * RUN


class Unpacked(NamedTuple):
    kv: Tensor
    slots: Tensor
    fits: Tensor  # an int32 on the device. Where it is 0, the two above hold nothing
    overflows: Tensor  # its opposite


def program(problem: Problem) -> Program:
    defines = attention.cache_defines(problem, MOST_WORDS=MOST_WORDS)
    return Program("sm90/unpack.cu", ARGUMENTS, 512, 8 * MOST_WORDS + 64, defines, harmless_spill_bytes=8)


def variants(gpu: Gpu) -> list[Variant]:
    return [Variant(program(problem)) for problem in attention.example_caches(FP8_DS_MLA)]


def unpacker(binding: Binding) -> Callable[[Tensor, Tensor, int], Unpacked]:
    """Its arguments are a cache of up to MOST_SLOTS, lists of slots, and the most rows to convert."""
    kernel, device = load(program(binding.problem), binding), binding.device

    def run(kv: Tensor, slots: Tensor, most_rows: int) -> Unpacked:
        num_slots = kv.shape[0] * kv.shape[1]
        words, most_runs = ceil_div(num_slots, 32 * RUN), ceil_div(min(most_rows, num_slots), RUN)
        state = torch.zeros(2 + words, dtype=torch.int32, device=device)
        rows = torch.empty(most_runs, RUN, binding.problem.spec.head_dim, dtype=torch.bfloat16, device=device)
        new_slots = torch.empty_like(slots)
        for target in (0, rows.data_ptr()):
            kernel(
                kernel.resident_clusters[1],
                slots=slots.data_ptr(),
                count=slots.numel(),
                kv=kv.data_ptr(),
                page_stride=kv.stride(0) * kv.element_size(),
                num_slots=num_slots,
                page_size=kv.shape[1],
                marks=state[2:].data_ptr(),
                words=words,
                most_runs=most_runs,
                rows=target,
                new_slots=new_slots.data_ptr(),
                outcome=state.data_ptr(),
            )
        return Unpacked(rows, new_slots, state[0], state[1])

    return run
