"""A row is the latent in e4m3, an fp32 scale for each tile of it, then RoPE in bf16."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mla_dispatch.errors import ConfigError
from mla_dispatch.facts import FP8_DS_MLA
from mla_dispatch.formats.base import KVLayout, Regions, as_bytes
from mla_dispatch.formats.scaling import E4M3_MAX, power_of_two, scale_exponent, to_e4m3

LATENT_TILE = 128
LATENT_MIN_SCALE = 1e-4  # the vendors' floor, kept so that our bytes equal theirs


@dataclass(frozen=True)
class Fp8DsMla(KVLayout):
    name = FP8_DS_MLA
    free_scales = True

    def __post_init__(self) -> None:
        if self.latent_dim % LATENT_TILE:
            raise ConfigError(
                f"fp8_ds_mla needs a kv_lora_rank that is a multiple of {LATENT_TILE}, got {self.latent_dim}; "
                "use kv_cache_dtype='bf16'"
            )

    @property
    def tiles(self) -> int:
        return self.latent_dim // LATENT_TILE

    @property
    def rope_offset(self) -> int:
        return self.latent_dim + 4 * self.tiles

    def scales(self, rows: Tensor) -> Tensor:
        return rows[..., self.latent_dim : self.rope_offset].view(torch.float32)

    def encode(self, latent: Tensor, rope: Tensor) -> Regions:
        tiles = latent.float().unflatten(1, (self.tiles, LATENT_TILE))
        scales = power_of_two(scale_exponent(tiles.abs().amax(-1), E4M3_MAX, LATENT_MIN_SCALE))
        parts = [to_e4m3(tiles / scales[..., None]), scales, rope.bfloat16()]
        return (torch.cat([as_bytes(part) for part in parts if part.shape[-1]], 1),)

    def decode(self, *rows: Tensor) -> Tensor:
        (row,) = rows
        tiles = row[..., : self.latent_dim].view(torch.float8_e4m3fn).float().unflatten(-1, (self.tiles, -1))
        latent = tiles.mul_(self.scales(row)[..., None]).flatten(-2)
        if not self.rope_dim:
            return latent
        return torch.cat([latent, row[..., self.rope_offset : self.row_bytes].view(torch.bfloat16)], -1)
