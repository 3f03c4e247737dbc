"""The top-k's launch for rows far longer than the rest of their batch. top_k.py makes it."""

from mla_dispatch.kernels.cuda.portable import top_k
from mla_dispatch.kernels.variant import Variant, example
from mla_dispatch.probing.environment import Gpu


def variants(gpu: Gpu) -> list[Variant]:
    return [Variant(top_k.program(example(), top_k.OUTLIERS))] if gpu.sm in top_k.CLUSTER_SMS else []
