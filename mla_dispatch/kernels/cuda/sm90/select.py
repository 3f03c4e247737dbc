"""Scores and top-k for a batch whose scores might not fit the buffer, at a cost that follows its real lengths."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from mla_dispatch.kernels.cuda.build import Program
from mla_dispatch.kernels.cuda.common import scores
from mla_dispatch.kernels.cuda.common.batch import batch_arguments
from mla_dispatch.kernels.cuda.launch import load
from mla_dispatch.kernels.cuda.portable import top_k
from mla_dispatch.kernels.variant import Variant, example
from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.scores import ROW_ALIGNMENT, Scores, ScoresArgs, width_of
from mla_dispatch.ops.top_k import TopKArgs
from mla_dispatch.probing.environment import Gpu
from mla_dispatch.problem import Problem

ARGUMENTS = """
    index:pointer q:pointer weights:pointer buffer:pointer table:pointer seq_lens:pointer requests:pointer later:pointer
    most_seen:pointer out:pointer positions:pointer counters:pointer
    index_stride:i64 table_stride:i64 page_step:i64 length_step:i64 buffer_size:i64
    num_pages:i32 num_requests:i32 tokens:i32 next_n:i32 width:i32 table_tokens:i32 least_keys:i32
"""
MOST_BUFFER = 1 << 30  # scores
SPILL_BYTES = 128  # scoring takes every register, so what the loop around it keeps goes to memory

# Single tokens wait for memory, so they leave half of an SM to the top-k, whose blocks then start early. The driver
# sets aside shared memory for two such blocks, and the second one's share has to hold the top-k's.
HALF_AN_SM = scores.Block(warpgroups=2, stages=4, least_shared_bytes=100 << 10)
# Four warpgroups leave a thread 128 registers, which hold the weights of this many tokens x heads.
MOST_WEIGHTS_FOR_FOUR_WARPGROUPS = 128
PIECE_SPAN = 1536  # the tokens of a piece, more of which seldom fit the buffer


def block(tokens: int, heads: int) -> scores.Block:
    if tokens == 1:
        return HALF_AN_SM
    return scores.Block(warpgroups=4 if tokens * heads <= MOST_WEIGHTS_FOR_FOUR_WARPGROUPS else 3, stages=2)


DESIGN = scores.Design("sm90/scores.cu", block, uneven_span=4096, weaves=True)


def program(problem: Problem, quantize: bool) -> Program:
    scoring = scores.program(DESIGN._replace(uneven_span=PIECE_SPAN), problem, scores.UNEVEN, quantize)
    picking, picking_bytes = top_k.defines(problem, scoring.threads // 128)
    shared_bytes = max(scoring.shared_bytes, picking_bytes) + 512
    defines = tuple((dict(scoring.defines) | picking).items())
    return Program(
        "sm90/select.cu", ARGUMENTS, scoring.threads, shared_bytes, defines, harmless_spill_bytes=SPILL_BYTES
    )


def variants(gpu: Gpu) -> list[Variant]:
    return [Variant(program(example(), True)), Variant(program(example(index_heads=32, deterministic=True), False))]


def selector(binding: Binding, score: Callable[..., Tensor]) -> Scores:
    """The rows that fit side by side go through the usual two kernels, and select.cu takes the rest."""
    assert binding.gpu is not None
    problem, sm_count, pick = binding.problem, binding.gpu.sm_count, top_k.bind(binding)
    kernel_for = functools.cache(lambda dtype: load(program(problem, dtype == torch.bfloat16), binding))

    def run(args: ScoresArgs) -> Tensor:
        assert args.out is not None
        assert args.slots is not None
        buffer, batch, tokens, width = args.out, args.batch, args.batch.num_tokens, width_of(problem, args.batch)
        size, counters = min(len(buffer), MOST_BUFFER), torch.empty(2, dtype=torch.int32, device=binding.device)
        # Short of the table's end, where the two kernels may count a key more or less.
        narrow = max(min(size // tokens, width - 2), 0) // ROW_ALIGNMENT * ROW_ALIGNMENT
        fitting = buffer.as_strided((tokens, narrow), (narrow, 1))
        score(replace(args, out=fitting), only_fitting=True, cleared=counters.data_ptr())
        pick(TopKArgs(fitting, batch, args.slots, args.positions), only_fitting=True)
        kernel_for(args.q.dtype)(
            sm_count,
            index=args.index.data_ptr(),
            index_stride=args.index.stride(0),
            num_pages=args.index.shape[0],
            q=args.q.data_ptr(),
            weights=args.weights.data_ptr(),
            buffer=buffer.data_ptr(),
            buffer_size=size,
            out=args.slots.data_ptr(),
            positions=0 if args.positions is None else args.positions.data_ptr(),
            counters=counters.data_ptr(),
            num_requests=len(batch.seq_lens),
            tokens=tokens,
            width=width,
            table_tokens=batch.block_table.shape[1] * problem.page_size,
            least_keys=max(narrow, problem.picking.count) + 1,
            **batch_arguments(batch),
        )
        return buffer

    return run
