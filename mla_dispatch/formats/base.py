"""What every layout says of itself."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

PADDED_ROPE_DIM = 64  # engines keep this many zeros in the rows of a model that has no RoPE part
VECTOR_BYTES = 16  # the widest load, and so the alignment that kernels want

Regions = tuple[Tensor, ...]


class Layout(ABC):
    """A cache is [pages, page_size, row]. A page is one or more regions, each with a row for every token."""

    name: ClassVar[str]
    dtype: ClassVar[torch.dtype] = torch.uint8

    @property
    @abstractmethod
    def region_bytes(self) -> tuple[int, ...]:
        """What a token has in each region. With several, the tensor's rows are only a way to count bytes."""

    @property
    def row_bytes(self) -> int:
        return sum(self.region_bytes)

    @property
    def accepted_row_bytes(self) -> tuple[int, ...]:
        return (self.row_bytes,)

    def page_stride(self, page_size: int, row_bytes: int) -> int:
        """In bytes, of the pages that we allocate."""
        return page_size * row_bytes

    def regions(self, pages: Tensor) -> Regions:
        """Views of `pages` [..., page_size, row], each [..., page_size, n]."""
        if len(self.region_bytes) == 1:
            return (pages,)
        page_size = pages.shape[-2]
        parts = pages.flatten(-2).split([page_size * size for size in self.region_bytes], -1)
        return tuple(part.unflatten(-1, (page_size, -1)) for part in parts)

    def fill(self, pages: Tensor, encoded: Regions) -> Tensor:
        """Stores a token in every slot of `pages`."""
        for region, rows in zip(self.regions(pages), encoded, strict=True):
            region[..., : rows.shape[1]] = rows.unflatten(0, region.shape[:2])
        return pages


@dataclass(frozen=True)
class KVLayout(Layout):
    """Of the cache that attention reads. Raises ConfigError for widths that it cannot hold."""

    latent_dim: int
    rope_dim: int

    free_scales: ClassVar[bool] = False  # whether another writer's scales may be other than powers of two

    @property
    @abstractmethod
    def rope_offset(self) -> int:
        """Where in a row the RoPE part starts, in bf16."""

    @property
    def region_bytes(self) -> tuple[int, ...]:
        return (self.rope_offset + 2 * self.rope_dim,)

    @property
    def accepted_row_bytes(self) -> tuple[int, ...]:
        return (self.row_bytes,) if self.rope_dim else (self.row_bytes, self.row_bytes + 2 * PADDED_ROPE_DIM)

    @property
    def element_bytes(self) -> int:
        return self.dtype.itemsize

    def alignment(self, row_bytes: int) -> int:
        """What kernels may assume of a page's address."""
        return alignment_of(row_bytes)

    @abstractmethod
    def encode(self, latent: Tensor, rope: Tensor) -> Regions:
        """[T, latent_dim] and [T, n] -> each region's rows, in the cache's dtype."""

    @abstractmethod
    def decode(self, *rows: Tensor) -> Tensor:
        """Each region's rows [..., n] -> fp32 [..., latent_dim + rope_dim]."""


@dataclass(frozen=True)
class IndexLayout(Layout):
    """Of the indexer's cache: a page has every token's key, then every token's scale."""

    dim: int
    page_size: int

    @property
    def key_bytes(self) -> int:
        return self.region_bytes[0]

    @property
    def scale_offset(self) -> int:
        return self.page_size * self.key_bytes

    @property
    def page_bytes(self) -> int:
        return self.page_size * self.row_bytes

    @abstractmethod
    def encode(self, keys: Tensor) -> Regions:
        """[T, dim] -> the keys' bytes, and their scales'."""


def alignment_of(size: int) -> int:
    return min(size & -size, VECTOR_BYTES)


def as_bytes(values: Tensor) -> Tensor:
    return values.flatten(1).contiguous().view(torch.uint8)
