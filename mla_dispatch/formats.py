"""The byte layout of every cache, defined once."""

from dataclasses import dataclass
from typing import Literal

FP8_DS_MLA = "fp8_ds_mla"
BF16 = "bf16"
CACHE_FORMATS = (FP8_DS_MLA, BF16)

INDEX_FP8 = "fp8"
INDEX_FP4 = "fp4"
INDEX_FORMATS = (INDEX_FP8, INDEX_FP4)

Scales = Literal["pow2", "arbitrary"]

LATENT_TILE = 128  # latent values that share one fp32 scale
FP4_GROUP = 32  # e2m1 values that share one ue8m0 scale
PADDED_ROPE_DIM = 64  # engines keep this many zeros in the rows of a model that has no RoPE part

E4M3_MAX = 448.0
E2M1_MAX = 6.0
# The vendors' floors, kept so that our bytes equal theirs: the latent's bounds the scale,
# the indexer's bounds the largest magnitude.
LATENT_MIN_SCALE = 1e-4
INDEX_MIN_AMAX = 1e-4

VECTOR_BYTES = 16  # the widest load, and so the alignment that kernels want


@dataclass(frozen=True)
class KVLayout:
    """One token's row. fp8_ds_mla: e4m3 latent, fp32 scales, bf16 RoPE. bf16: latent, RoPE."""

    format: str
    latent_dim: int
    rope_dim: int

    @property
    def quantized(self) -> bool:
        return self.format == FP8_DS_MLA

    @property
    def tiles(self) -> int:
        return self.latent_dim // LATENT_TILE

    @property
    def scale_offset(self) -> int:
        return self.latent_dim

    @property
    def rope_offset(self) -> int:
        return self.latent_dim + 4 * self.tiles if self.quantized else 2 * self.latent_dim

    @property
    def row_bytes(self) -> int:
        return self.rope_offset + 2 * self.rope_dim

    @property
    def element_bytes(self) -> int:
        """Of the cache tensor, which is uint8 for fp8_ds_mla and bfloat16 otherwise."""
        return 1 if self.quantized else 2

    @property
    def accepted_row_bytes(self) -> tuple[int, ...]:
        if self.rope_dim:
            return (self.row_bytes,)
        return (self.row_bytes, self.row_bytes + 2 * PADDED_ROPE_DIM)


@dataclass(frozen=True)
class IndexLayout:
    """One page: every token's key, then every token's scale. Rows are only a way to count bytes."""

    format: str
    dim: int
    page_size: int

    @property
    def key_bytes(self) -> int:
        return self.dim if self.format == INDEX_FP8 else self.dim // 2

    @property
    def scale_bytes(self) -> int:
        return 4 if self.format == INDEX_FP8 else self.dim // FP4_GROUP

    @property
    def row_bytes(self) -> int:
        return self.key_bytes + self.scale_bytes

    @property
    def scale_offset(self) -> int:
        return self.page_size * self.key_bytes

    @property
    def page_bytes(self) -> int:
        return self.page_size * self.row_bytes
