"""The indexer on wgmma."""

import functools

from mla_dispatch.kernels.cuda.common import scores
from mla_dispatch.kernels.cuda.sm90.select import DESIGN, selector
from mla_dispatch.kernels.variant import Variant
from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.scores import Scores
from mla_dispatch.probing.environment import Gpu


def variants(gpu: Gpu) -> list[Variant]:
    return scores.variants_of(lambda _: DESIGN)


def bind(binding: Binding) -> Scores:
    score = scores.bind_design(binding, DESIGN)
    select = functools.cache(lambda: selector(binding, score))
    return lambda args: score(args) if args.slots is None else select()(args)
