"""The indexer's two layouts. Their quantizers serve its queries too."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mla_dispatch.errors import ConfigError
from mla_dispatch.facts import INDEX_FP4, INDEX_FP8
from mla_dispatch.formats.base import IndexLayout, Regions, as_bytes
from mla_dispatch.formats.scaling import E4M3_MAX, power_of_two, scale_exponent, to_e4m3

FP4_GROUP = 32  # e2m1 values that share one ue8m0 scale
E2M1_MAX = 6.0
INDEX_MIN_AMAX = 1e-4  # the vendors' floor, kept so that our bytes equal theirs


@dataclass(frozen=True)
class IndexFp8(IndexLayout):
    name = INDEX_FP8

    def __post_init__(self) -> None:
        _require_multiple(self, 4)

    @property
    def region_bytes(self) -> tuple[int, ...]:
        return self.dim, 4

    def encode(self, keys: Tensor) -> Regions:
        values, scales = quantize_index(keys)
        return as_bytes(values), as_bytes(scales[:, None])


@dataclass(frozen=True)
class IndexFp4(IndexLayout):
    name = INDEX_FP4

    def __post_init__(self) -> None:
        _require_multiple(self, 4 * FP4_GROUP)

    @property
    def region_bytes(self) -> tuple[int, ...]:
        return self.dim // 2, self.dim // FP4_GROUP

    def encode(self, keys: Tensor) -> Regions:
        return quantize_index_fp4(keys)


def quantize_index(values: Tensor) -> tuple[Tensor, Tensor]:
    """[..., dim] -> e4m3 [..., dim] and power-of-two fp32 scales [...]."""
    values = values.float()
    scales = power_of_two(scale_exponent(values.abs().amax(-1).clamp(min=INDEX_MIN_AMAX), E4M3_MAX))
    return to_e4m3(values / scales[..., None]), scales


def quantize_index_fp4(values: Tensor) -> tuple[Tensor, Tensor]:
    """[..., dim] -> packed e2m1 [..., dim / 2], low nibble first, and ue8m0 scales [..., dim / 32], as uint8."""
    groups = values.float().unflatten(-1, (-1, FP4_GROUP))
    exponents = scale_exponent(groups.abs().amax(-1).clamp(min=INDEX_MIN_AMAX), E2M1_MAX)
    size = (groups.abs() / power_of_two(exponents)[..., None]).clamp(max=E2M1_MAX)
    # e2m1 steps by 0.5 up to 2, by 1 up to 4, then by 2. Rounding to even also makes the code even.
    codes = torch.where(size < 2, (2 * size).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    nibbles = (codes + 8 * ((groups < 0) & (codes > 0))).to(torch.uint8).flatten(-2)
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4), exponents.to(torch.uint8)


def _require_multiple(layout: IndexLayout, multiple: int) -> None:
    if layout.dim % multiple:
        raise ConfigError(
            f"an {layout.name} indexer cache needs an index_dim that is a multiple of {multiple}, got {layout.dim}"
        )
