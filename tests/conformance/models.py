"""The newer models' kinds of layer, cut down where there is no GPU."""

from dataclasses import replace

from tests.conformance.rules import ON_GPU, TOPK, Shape

V4 = Shape(heads=8, topk=512 if ON_GPU else 72, latent=448, sinks=True, window=128 if ON_GPU else 40, ratio=4)
V41 = replace(V4, index_heads=32, ratio=2, blocks=2048 if ON_GPU else 12)
GLM_FLASH = Shape(heads=8, index_heads=32, rope=0, ratio=4, groups="tail")
HY4 = Shape(heads=8, index_heads=32, sinks=True)
HY4_FLASH = replace(HY4, index_heads=16, ratio=4, groups="own")
LONGCAT = Shape(heads=8, index_heads=16, first=16, last=TOPK // 2)


def long_enough(shape):
    """Tokens that give a row several times the keys that it may pick."""
    return max(shape.topk * shape.ratio // shape.group, shape.blocks * 8 * shape.ratio) * (5 if ON_GPU else 3) // 2 + 19
