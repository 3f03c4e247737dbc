"""A row is the latent, then RoPE."""

import torch
from torch import Tensor

from mla_dispatch.facts import BF16
from mla_dispatch.formats.base import KVLayout, Regions


class Bf16(KVLayout):
    name = BF16
    dtype = torch.bfloat16

    @property
    def rope_offset(self) -> int:
        return 2 * self.latent_dim

    def encode(self, latent: Tensor, rope: Tensor) -> Regions:
        return (torch.cat([latent, rope], 1).bfloat16(),)

    def decode(self, *rows: Tensor) -> Tensor:
        return rows[0][..., : self.latent_dim + self.rope_dim].float()
