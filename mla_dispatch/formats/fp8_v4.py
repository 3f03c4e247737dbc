"""DeepSeek-V4's layout. A page has every token's e4m3 latent and bf16 RoPE, then every token's ue8m0 scales."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from mla_dispatch.arithmetic import round_up
from mla_dispatch.errors import ConfigError
from mla_dispatch.facts import FP8_V4
from mla_dispatch.formats.base import VECTOR_BYTES, KVLayout, Regions, as_bytes
from mla_dispatch.formats.scaling import E4M3_MAX, power_of_two, scale_exponent, to_e4m3

WIDTHS = (448, 64)
TILE = 64
SCALE_BYTES = 8  # one for each tile, and one unused
MIN_AMAX = 1e-4  # the engines' floor, kept so that our bytes equal theirs


@dataclass(frozen=True)
class Fp8V4(KVLayout):
    name = FP8_V4

    def __post_init__(self) -> None:
        if (self.latent_dim, self.rope_dim) != WIDTHS:
            raise ConfigError(
                f"{self.name} holds a kv_lora_rank of {WIDTHS[0]} and a rope_dim of {WIDTHS[1]}, got {self.latent_dim} "
                f"and {self.rope_dim}; use kv_cache_dtype='fp8'"
            )

    @property
    def rope_offset(self) -> int:
        return self.latent_dim

    @property
    def region_bytes(self) -> tuple[int, ...]:
        return self.latent_dim + 2 * self.rope_dim, SCALE_BYTES

    def page_stride(self, page_size: int, row_bytes: int) -> int:
        return round_up(page_size * row_bytes, self.region_bytes[0])  # as FlashMLA wants it

    def alignment(self, row_bytes: int) -> int:
        return VECTOR_BYTES

    def encode(self, latent: Tensor, rope: Tensor) -> Regions:
        tiles = latent.float().unflatten(1, (-1, TILE))
        exponents = scale_exponent(tiles.abs().amax(-1).clamp(min=MIN_AMAX), E4M3_MAX)
        values = to_e4m3(tiles / power_of_two(exponents)[..., None])
        return torch.cat([as_bytes(values), as_bytes(rope.bfloat16())], 1), pad(exponents.to(torch.uint8), (0, 1))

    def decode(self, *rows: Tensor) -> Tensor:
        data, exponents = rows
        tiles = data[..., : self.latent_dim].view(torch.float8_e4m3fn).float().unflatten(-1, (-1, TILE))
        latent = tiles.mul_(power_of_two(exponents[..., :-1, None].int())).flatten(-2)
        return torch.cat([latent, data[..., self.latent_dim :].view(torch.bfloat16)], -1)
