"""How scores.cu is built for a problem and a kind of batch."""

from mla_dispatch.kernels.cuda.build import Program
from mla_dispatch.problem import Problem

TILE_KEYS = 64
MOST_GROUP = 4  # tokens that share a tile of keys
STAGES = 3

# Four warpgroups leave a thread 128 registers, which hold the weights of this many tokens x heads.
MOST_WEIGHTS_FOR_FOUR_WARPGROUPS = 128

STAGE_BYTES = 17 * 128  # a warp's 16 keys and their scales
UNIT_BYTES = 16


def tokens_per_unit(next_n: int) -> int:
    """Work is scheduled by request where one group holds all its tokens, and by token elsewhere."""
    return next_n if 0 < next_n <= MOST_GROUP else 1


def score_program(problem: Problem, next_n: int, quantize: bool) -> Program:
    """`next_n` is 0 for a ragged batch. `quantize` says that the query is bf16."""
    whole_requests = 0 < next_n <= MOST_GROUP
    group = next_n if whole_requests else MOST_GROUP
    columns = 32 if problem.spec.index_heads <= 32 else 64
    warpgroups = 4 if group * columns <= MOST_WEIGHTS_FOR_FOUR_WARPGROUPS else 3
    threads = 128 * warpgroups
    defines = {
        "HEADS": problem.spec.index_heads,
        "PAGE_SIZE": problem.page_size,
        "QUANTIZE": quantize,
        "GROUP": group,
        "WHOLE_REQUESTS": whole_requests,
        "WARPGROUPS": warpgroups,
        "STAGES": STAGES,
    }
    queries, rings = group * columns * problem.index_layout.row_bytes, threads // 32 * STAGES * STAGE_BYTES
    shared_bytes = queries + rings + threads * UNIT_BYTES + 128
    return Program("scores", threads, shared_bytes, tuple(defines.items()), architecture_specific=True)
