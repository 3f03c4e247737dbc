"""Power-of-two scales, and rounding to e4m3."""

import torch
from torch import Tensor

E4M3_MAX = 448.0


def scale_exponent(amax: Tensor, largest: float, min_scale: float = 0.0) -> Tensor:
    """The biased fp32 exponent of the least power of two that is at least `amax / largest` and `min_scale`."""
    # Dividing by a tensor rounds correctly. A scalar becomes a reciprocal on CUDA, and can miss a power of two.
    least = (amax / torch.full_like(amax, largest)).clamp(min=min_scale)
    return ((least.view(torch.int32) + 0x7FFFFF) >> 23).clamp(1, 253)


def power_of_two(exponent: Tensor) -> Tensor:
    return (exponent << 23).view(torch.float32)


def to_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
