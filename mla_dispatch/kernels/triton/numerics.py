"""Conversions and products that differ by architecture. SM is 0 in the interpreter.

Triton has no e4m3 type below SM89. Its interpreter rounds to e4m3 and bf16 wrongly, and cannot multiply bf16.
"""

import triton
import triton.language as tl

from mla_dispatch.formats import index, scaling

FIRST_SM_WITH_E4M3 = tl.constexpr(89)
FIRST_SM_WITH_FP16_TO_BF16 = tl.constexpr(90)
E4M3_MAX = tl.constexpr(scaling.E4M3_MAX)
INDEX_MIN_AMAX = tl.constexpr(index.INDEX_MIN_AMAX)
FP4_GROUP = tl.constexpr(index.FP4_GROUP)
E2M1_MAX = tl.constexpr(index.E2M1_MAX)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def scale_exponent(amax: tl.tensor, largest: tl.constexpr) -> tl.tensor:
    """The biased exponent of the least power of two that is at least `amax / largest`, with no rounding."""
    bound = tl.full([], largest, tl.float32).to(tl.int32, bitcast=True)
    exponent = ((amax.to(tl.int32, bitcast=True) - bound + 0x7FFFFF) >> 23) + 127
    return tl.where(amax < INFINITY, exponent, 253)


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def to_e4m3(values: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """fp32 to e4m3 bytes: to nearest even, saturating."""
    if SM >= FIRST_SM_WITH_E4M3:
        codes = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(values), E4M3_MAX)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # fp32 steps by 2^-9 there, as these do
        sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
        codes = tl.where(values == values, tl.where(size < 0.015625, subnormal, normal) | sign, 0x7F).to(tl.uint8)
    return codes


@triton.jit
def from_e4m3(codes: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """e4m3 bytes as the narrowest float that holds them here."""
    if SM >= FIRST_SM_WITH_E4M3:
        values = codes.to(tl.float8e4nv, bitcast=True)
    else:
        wide = codes.to(tl.uint16)
        size = (wide & 0x7F) << 7
        bits = tl.where(size == 0x3F80, 0x7FFF, size | ((wide & 0x80) << 8)).to(tl.uint16)
        values = bits.to(tl.float16, bitcast=True) * 256.0
    return values


@triton.jit
def quantize_index(values: tl.tensor, SM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Indexer keys or queries [rows, dim] to e4m3 bytes, and each row's scale."""
    values = values.to(tl.float32)
    exponent = scale_exponent(tl.maximum(tl.max(tl.abs(values), 1), INDEX_MIN_AMAX), E4M3_MAX)
    return to_e4m3(values * power_of_two(254 - exponent)[:, None], SM), power_of_two(exponent)


@triton.jit
def quantize_fp4(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The same to pairs of e2m1 [rows, dim / 2], and ue8m0 scales [rows, dim / 32]."""
    ROWS: tl.constexpr = values.shape[0]
    DIM: tl.constexpr = values.shape[1]
    groups = tl.reshape(values.to(tl.float32), [ROWS, DIM // FP4_GROUP, FP4_GROUP])
    exponent = scale_exponent(tl.maximum(tl.max(tl.abs(groups), 2), INDEX_MIN_AMAX), E2M1_MAX)
    size = tl.minimum(tl.abs(groups) * power_of_two(254 - exponent)[:, :, None], E2M1_MAX)
    # e2m1 steps by 0.5 up to 2, by 1 up to 4, then by 2. Adding 2^23 rounds to an even integer.
    steps = tl.where(size < 2, 2 * size, tl.where(size < 4, size + 2, size * 0.5 + 4))
    codes = (steps + 8388608.0).to(tl.int32, bitcast=True) & 7
    low, high = tl.split(tl.reshape(tl.where((groups < 0) & (codes > 0), codes + 8, codes), [ROWS, DIM // 2, 2]))
    return (low | (high << 4)).to(tl.uint8), exponent.to(tl.uint8)


@triton.jit
def head_scores(keys: tl.tensor, queries: tl.tensor, gains: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """The indexer's term for each key and head, before the key's scale. A NaN stays one."""
    products = tl.dot(from_e4m3(keys, SM), queries)
    return tl.maximum(products, 0.0, propagate_nan=tl.PropagateNan.ALL) * gains[None, :]


@triton.jit
def ordered(scores: tl.tensor) -> tl.tensor:
    """`glue.ordered_keys`: int32 in the scores' order. Zeros tie, and NaN is the largest."""
    bits = scores.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    return tl.where(size > 0x7F800000, 0x7FFFFFFF, tl.where((bits < 0) & (size > 0), ~size, size))


@triton.jit
def load_bf16(pointers: tl.tensor, mask: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """Zeros where masked. The interpreter gets fp32, since its own conversions take most of its time."""
    if SM == 0:
        bits = tl.load(pointers.to(tl.pointer_type(tl.uint16)), mask, 0).to(tl.uint32) << 16
        values = bits.to(tl.float32, bitcast=True)
    else:
        values = tl.load(pointers, mask, 0.0)
    return values


@triton.jit
def to_bf16(values: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    if SM == 0:
        bits = values.to(tl.uint32, bitcast=True)
        rounded = tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
        result = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = values.to(tl.bfloat16)
    return result


@triton.jit
def bf16_operand(values: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """What `tl.dot` takes for a bf16 product."""
    if SM == 0:
        result = values.to(tl.float32)
    elif values.dtype == tl.float16 or (SM < FIRST_SM_WITH_FP16_TO_BF16 and values.dtype == tl.float8e4nv):
        result = values.to(tl.float16).to(tl.float32).to(tl.bfloat16)
    else:
        result = values.to(tl.bfloat16)
    return result
