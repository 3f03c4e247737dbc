"""The indexer on wgmma."""

from mla_dispatch.kernels.cuda.common import scores
from mla_dispatch.kernels.variant import Variant
from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.scores import Scores
from mla_dispatch.probing.environment import Gpu

# Four warpgroups leave a thread 128 registers, which hold the weights of this many tokens x heads.
MOST_WEIGHTS_FOR_FOUR_WARPGROUPS = 128

DESIGN = scores.Design("sm90/scores.cu", 2, lambda columns: 4 if columns <= MOST_WEIGHTS_FOR_FOUR_WARPGROUPS else 3)


def variants(gpu: Gpu) -> list[Variant]:
    return scores.variants_of(lambda _: DESIGN)


def bind(binding: Binding) -> Scores:
    return scores.bind_design(binding, DESIGN)
