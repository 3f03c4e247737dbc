"""The indexer on mma.sync."""

from mla_dispatch.kernels.cuda.common import scores
from mla_dispatch.kernels.variant import Variant
from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.scores import Scores
from mla_dispatch.probing.environment import Gpu
from mla_dispatch.problem import Problem

# Whose mma.sync multiplies e4m3. SM90 and SM100 accept the instruction, and convert both sides anew for each product.
E4M3_PRODUCT_SMS = (89, 120, 121)
SMS_WITH_LARGER_PRODUCTS = (90, 100, 103)  # where the other kernels use instructions that are faster than mma.sync
MOST_QUERY_BYTES = 128  # that a warp has registers for, of each of the 128 columns
BLOCK = scores.Block(warpgroups=2, stages=4)


def design(problem: Problem, gpu: Gpu) -> scores.Design:
    e4m3 = gpu.real_sm in E4M3_PRODUCT_SMS
    # Where a warp's keys start at any row of a page, finding them takes registers that the largest group needs.
    most_tokens = 2 if scores.TILE_KEYS % problem.index_layout.page_size else scores.MOST_GROUP
    most_group = min(MOST_QUERY_BYTES // (scores.padded_heads(problem) * (1 if e4m3 else 2)), most_tokens)
    return scores.Design("portable/scores_mma.cu", lambda *_: BLOCK, most_group, (("E4M3_PRODUCTS", e4m3),))


def variants(gpu: Gpu) -> list[Variant]:
    return scores.variants_of(lambda problem: design(problem, gpu)) if gpu.sm not in SMS_WITH_LARGER_PRODUCTS else []


def bind(binding: Binding) -> Scores:
    assert binding.gpu is not None
    return scores.bind_design(binding, design(binding.problem, binding.gpu))
