"""The exact top-k, with one cluster for each row."""

import functools
from collections.abc import Mapping

from mla_dispatch.arithmetic import ceil_div, round_up
from mla_dispatch.kernels.cuda.build import Program
from mla_dispatch.kernels.cuda.common.batch import batch_arguments
from mla_dispatch.kernels.cuda.launch import FIRST_SM, load
from mla_dispatch.kernels.variant import Variant, example
from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.top_k import TopK, TopKArgs
from mla_dispatch.probing.environment import Gpu
from mla_dispatch.problem import Problem

ARGUMENTS = """
    scores:pointer table:pointer seq_lens:pointer requests:pointer later:pointer out:pointer
    score_stride:i64 table_stride:i64 page_step:i64 length_step:i64 next_n:i32 width:i32 cluster_size:i32
"""
BINS = 4096
THREADS = 512
LARGEST_CLUSTER = 16
LEAST_STRETCH = 4096  # positions; a shorter one does not pay for its block


def program(problem: Problem) -> Program:
    defines = {
        "THREADS": THREADS,
        "BLOCKS_PER_SM": 2,
        "TOPK": problem.spec.topk,
        "PAGE_SIZE": problem.page_size,
        "SORTED": problem.deterministic,
    }
    shared_bytes = 2 * 4 * BINS + 8 * round_up(problem.spec.topk + BINS, THREADS) + 256
    return Program("portable/top_k.cu", ARGUMENTS, THREADS, shared_bytes, tuple(defines.items()), LARGEST_CLUSTER)


def one_block_per_sm(resident: Mapping[int, int], sm_count: int) -> dict[int, int]:
    """The clusters that run at once if no two blocks share an SM."""
    sharing = max(1, resident[1] // sm_count)
    return {size: count // sharing for size, count in resident.items()}


def cluster_size(clusters: int, pieces: int, resident: Mapping[int, int]) -> int:
    """Among the sizes at which all the clusters run at once, the smallest that leaves a block the fewest pieces."""
    sizes = (size for size, count in resident.items() if clusters <= count)
    return min(sizes, key=lambda size: (ceil_div(pieces, size), size), default=1)


def variants(gpu: Gpu) -> list[Variant]:
    problems = (example(), example(topk=BINS, deterministic=True)) if gpu.sm >= FIRST_SM else ()
    return [Variant(program(problem), problem) for problem in problems]


def bind(binding: Binding) -> TopK:
    assert binding.gpu is not None
    page_size, kernel = binding.problem.page_size, load(program(binding.problem), binding)
    # The kernel is bound by its instructions, so splitting a row helps only while it reaches idle SMs.
    resident = one_block_per_sm(kernel.resident_clusters, binding.gpu.sm_count)

    @functools.lru_cache(maxsize=4096)
    def blocks_for(tokens: int, stretches: int) -> int:
        return cluster_size(tokens, stretches, resident)

    def run(args: TopKArgs) -> None:
        scores, batch = args.scores, args.batch
        width = min(scores.shape[1], batch.block_table.shape[1] * page_size)
        blocks = blocks_for(batch.num_tokens, width // LEAST_STRETCH)
        kernel(
            batch.num_tokens,
            blocks,
            scores=scores.data_ptr(),
            score_stride=scores.stride(0),
            out=args.out.data_ptr(),
            width=width,
            cluster_size=blocks,
            **batch_arguments(batch),
        )

    return run
