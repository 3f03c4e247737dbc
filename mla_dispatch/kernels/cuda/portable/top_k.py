"""The exact top-k."""

import functools
from collections.abc import Callable, Mapping

from mla_dispatch.arithmetic import ceil_div, round_up
from mla_dispatch.kernels.cuda.build import Program
from mla_dispatch.kernels.cuda.common.batch import batch_arguments, visibility_defines
from mla_dispatch.kernels.cuda.launch import load
from mla_dispatch.kernels.cuda.portable import top_k_pooled
from mla_dispatch.kernels.cuda.portable.top_k_pooled import LARGEST_TEAM, Launch
from mla_dispatch.kernels.variant import Variant, example
from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.top_k import TopKArgs
from mla_dispatch.probing.environment import Gpu
from mla_dispatch.problem import Problem

ARGUMENTS = """
    scores:pointer table:pointer seq_lens:pointer requests:pointer later:pointer most_seen:pointer
    out:pointer positions:pointer score_stride:i64 table_stride:i64 page_step:i64 length_step:i64
    tokens:i32 next_n:i32 width:i32 table_tokens:i32 most_keys:i32 outlier_keys:i32 warmed_keys:i32
    teams:i32 team_size:i32 pooled_keys:i32 mailboxes:pointer
"""
WARPGROUPS = 4
CAPACITY = 8192  # scores that a block holds
FIXED_BYTES = 8192 + 768  # ties, histograms and counts
MOST_WARMED_TOKENS = 64
# SM12x has clusters too, but they are reported to be slow there.
CLUSTER_SMS = (90, 100, 103)
USUAL, POOLED, OUTLIERS = "portable/top_k.cu", "portable/top_k_pooled.cu", "portable/top_k_outliers.cu"
LEAST_OUTLIER_SHARE = 98304  # keys for each block of a row; fewer take no longer than a launch of their own
MOST_OUTLIER_TOKENS = 1024  # among more, one long row hardly shows
OUTLIER_CLUSTERS = 4
OUTLIER_SPILL_BYTES = 96  # the price of leaving half of an SM's registers to the usual launch


def defines(problem: Problem, warpgroups: int, clusters: bool = True) -> tuple[dict[str, int], int]:
    """For top_k_pick.cuh, and the shared memory that it takes."""
    picking, threads = problem.picking, 128 * warpgroups
    large = picking.count > 2048  # then the winners need the pages' room, to fit the smallest cards
    quads, staged_pages = ceil_div(CAPACITY, 4 * threads), 512 if large else 2560
    fixed = {
        "PICK_COUNT": picking.count,
        "WIDTH": picking.width,
        "FIRST": picking.first,
        "LAST": picking.last,
        "PICK_TOKENS": picking.group,
        **visibility_defines(picking.visibility),
        "PAGE_SIZE": problem.page_size,
        "SORTED": problem.deterministic,
        "CLUSTERS": clusters,
        "WARPGROUPS": warpgroups,
        "QUADS": quads,
        "SAMPLE_STRIDE": 48 if large else 96,  # the widest at which the scores above the floor fit one block
        "STAGED_PAGES": staged_pages,
    }
    return fixed, FIXED_BYTES + 32 * quads * threads + round_up(4 * (picking.count + staged_pages), 16)


def program(problem: Problem, source: str = USUAL) -> Program:
    fixed, shared_bytes = defines(problem, WARPGROUPS, source != POOLED)
    spill_bytes = OUTLIER_SPILL_BYTES if source == OUTLIERS else 0
    cluster = 1 if source == POOLED else LARGEST_TEAM
    return Program(source, ARGUMENTS, 128 * WARPGROUPS, shared_bytes, tuple(fixed.items()), cluster, spill_bytes)


def one_block_per_sm(resident: Mapping[int, int], sm_count: int) -> dict[int, int]:
    """The clusters that run at once if no two blocks share an SM."""
    sharing = max(1, resident[1] // sm_count)
    return {size: count // sharing for size, count in resident.items()}


def cluster_size(tokens: int, width: int, resident: Mapping[int, int]) -> int:
    """The largest power of two whose clusters all run at once, up to the first that holds a whole row."""
    sizes = (size for size in (2, 4, 8, 16) if tokens <= resident.get(size, 0) and size // 2 * CAPACITY < width)
    return max(sizes, default=1)


def variants(gpu: Gpu) -> list[Variant]:
    problems = (
        example(),
        example(topk=4096, deterministic=True, index_first=16, index_last=1024),
        example(index_ratio=4, index_groups="own"),
    )
    source = USUAL if gpu.sm in CLUSTER_SMS else POOLED
    return [Variant(program(problem, source), problem) for problem in problems]


def bind(binding: Binding) -> Callable[..., None]:
    assert binding.gpu is not None
    problem = binding.problem
    widest = problem.max_pages * problem.page_size // problem.picking.group
    if binding.gpu.sm in CLUSTER_SMS:
        launch = _cluster_launcher(binding, binding.gpu.sm_count, widest)
    else:
        launch = top_k_pooled.launcher(binding, load(program(problem, POOLED), binding), widest)

    def run(args: TopKArgs, only_fitting: bool = False) -> None:
        """With `only_fitting`, a row that needs more scores than there are is left alone, and not cut short."""
        scores, batch, tokens = args.scores, args.batch, args.batch.num_tokens
        table_tokens = batch.block_table.shape[1] * problem.page_size
        table_keys = table_tokens // problem.picking.group
        width = min(scores.shape[1], table_keys)
        arguments = batch_arguments(batch) | {
            "scores": scores.data_ptr(),
            "score_stride": scores.stride(0),
            "out": args.out.data_ptr(),
            "positions": 0 if args.positions is None else args.positions.data_ptr(),
            "tokens": tokens,
            "width": table_keys if only_fitting else width,
            "table_tokens": table_tokens,
            "most_keys": max(width, problem.picking.count),
            "warmed_keys": min(width, CAPACITY) if tokens <= MOST_WARMED_TOKENS else 0,
            "outlier_keys": 0,
            "pooled_keys": 0,
            "mailboxes": 0,
        }
        launch(tokens, width, arguments)

    return run


def _cluster_launcher(binding: Binding, sm_count: int, widest: int) -> Launch:
    problem = binding.problem
    usual = load(program(problem), binding)
    resident = one_block_per_sm(usual.resident_clusters, sm_count)
    blocks_for = functools.lru_cache(maxsize=4096)(functools.partial(cluster_size, resident=resident))
    largest = blocks_for(1, LEAST_OUTLIER_SHARE)
    outliers = load(program(problem, OUTLIERS), binding) if largest >= 8 and widest > 2 * LEAST_OUTLIER_SHARE else None

    def launch(tokens: int, width: int, arguments: dict[str, int]) -> None:
        blocks = blocks_for(tokens, width)
        outlier_keys = LEAST_OUTLIER_SHARE * blocks
        if outliers and 4 * blocks <= largest and width > 2 * outlier_keys and tokens <= MOST_OUTLIER_TOKENS:
            arguments["outlier_keys"] = outlier_keys
            outliers(OUTLIER_CLUSTERS, largest, teams=OUTLIER_CLUSTERS, team_size=largest, **arguments)
        usual(tokens, blocks, teams=tokens, team_size=blocks, **arguments)

    return launch
