"""Everything about the work that may change which kernel runs it."""

from dataclasses import dataclass
from typing import NamedTuple

from mla_dispatch import formats
from mla_dispatch.errors import ConfigError, require_positive_int
from mla_dispatch.formats import IndexLayout, KVLayout, Scales
from mla_dispatch.spec import ModelSpec

LIMITS = {
    "max_tokens": 1 << 22,
    "max_context": 1 << 24,
    "page_size": 1 << 16,
    "topk": 1 << 16,
    "num_heads": 1 << 10,
    "index_heads": 1 << 10,
}

Fact = int | str | bool


class CacheTraits(NamedTuple):
    """How an engine's cache may differ from one that we allocate. Each set of traits is routed apart."""

    scales: Scales = "pow2"
    strided_pages: bool = False
    padded_rows: bool = False


@dataclass(frozen=True)
class Problem:
    spec: ModelSpec
    cache_format: str
    index_format: str = formats.INDEX_FP8
    page_size: int = 64
    max_tokens: int = 256
    max_context: int = 131072
    deterministic: bool = False
    traits: CacheTraits = CacheTraits()  # noqa: RUF009 (immutable)

    def __post_init__(self) -> None:
        if not isinstance(self.spec, ModelSpec):
            raise ConfigError(f"spec must be a ModelSpec, got {type(self.spec).__name__}; see ModelSpec.from_config")
        for name, limit in LIMITS.items():
            value = getattr(self if hasattr(self, name) else self.spec, name)
            require_positive_int(name, value)
            if value > limit:
                raise ConfigError(f"{name} is {value:,}, above the limit of {limit:,}")
        if self.kv_layout.quantized and self.spec.kv_lora_rank % formats.LATENT_TILE:
            raise ConfigError(
                f"fp8_ds_mla needs a kv_lora_rank that is a multiple of {formats.LATENT_TILE}, "
                f"got {self.spec.kv_lora_rank}; use kv_cache_dtype='bf16'"
            )
        multiple = 4 if self.index_format == formats.INDEX_FP8 else 4 * formats.FP4_GROUP
        if self.spec.index_dim % multiple:
            raise ConfigError(
                f"an {self.index_format} indexer cache needs an index_dim that is a multiple of {multiple}, "
                f"got {self.spec.index_dim}"
            )

    @property
    def kv_layout(self) -> KVLayout:
        return KVLayout(self.cache_format, self.spec.kv_lora_rank, self.spec.rope_dim)

    @property
    def index_layout(self) -> IndexLayout:
        return IndexLayout(self.index_format, self.spec.index_dim, self.page_size)

    @property
    def row_bytes(self) -> int:
        return self.kv_layout.accepted_row_bytes[-1 if self.traits.padded_rows else 0]

    @property
    def max_pages(self) -> int:
        """The widest block table that the plan takes."""
        return -(-self.max_context // self.page_size)

    def facts(self) -> dict[str, Fact]:
        """What the conditions of a matrix rule may ask about, besides the call's tokens and batch."""
        return {
            "num_heads": self.spec.num_heads,
            "index_heads": self.spec.index_heads,
            "topk": self.spec.topk,
            "kv_lora_rank": self.spec.kv_lora_rank,
            "rope_dim": self.spec.rope_dim,
            "index_dim": self.spec.index_dim,
            "cache_format": self.cache_format,
            "index_format": self.index_format,
            "page_size": self.page_size,
            "max_context": self.max_context,
            "deterministic": self.deterministic,
            "scales": self.traits.scales,
            "strided_pages": self.traits.strided_pages,
            "row_bytes": self.row_bytes,
        }
