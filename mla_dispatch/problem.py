"""Everything about the work that may change which kernel runs it."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.errors import ConfigError, require_positive_int
from mla_dispatch.facts import FEATURES, INDEX_FP8, ROUTES, Fact, Scales
from mla_dispatch.formats import INDEX_LAYOUTS, KV_LAYOUTS, IndexLayout, KVLayout
from mla_dispatch.spec import ModelSpec

LIMITS = {
    "max_tokens": 1 << 22,
    "max_context": 1 << 24,
    "page_size": 1 << 16,
    "topk": 1 << 16,
    "num_heads": 1 << 10,
    "index_heads": 1 << 10,
}


class CacheTraits(NamedTuple):
    """How an engine's cache may differ from one that we allocate. Each set of traits is routed apart."""

    scales: Scales = "pow2"
    strided_pages: bool = False
    padded_rows: bool = False


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """The options of `plan` that reach the kernels as they were given, with their defaults."""

    page_size: int = 64
    max_tokens: int = 256
    max_context: int = 131072
    deterministic: bool = False

    def plan_options(self) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in fields(PlanOptions)}


@dataclass(frozen=True)
class Problem(PlanOptions):
    spec: ModelSpec
    cache_format: str
    index_format: str = INDEX_FP8
    traits: CacheTraits = CacheTraits()  # noqa: RUF009 (immutable)

    def __post_init__(self) -> None:
        if not isinstance(self.spec, ModelSpec):
            raise ConfigError(f"spec must be a ModelSpec, got {type(self.spec).__name__}; see ModelSpec.from_config")
        for name, limit in LIMITS.items():
            value = getattr(self if hasattr(self, name) else self.spec, name)
            require_positive_int(name, value)
            if value > limit:
                raise ConfigError(f"{name} is {value:,}, above the limit of {limit:,}")
        _ = self.kv_layout, self.index_layout  # each refuses widths that it cannot hold

    @cached_property
    def kv_layout(self) -> KVLayout:
        return KV_LAYOUTS[self.cache_format](self.spec.kv_lora_rank, self.spec.rope_dim)

    @cached_property
    def index_layout(self) -> IndexLayout:
        return INDEX_LAYOUTS[self.index_format](self.spec.index_dim, self.page_size)

    @property
    def row_bytes(self) -> int:
        return self.kv_layout.accepted_row_bytes[-1 if self.traits.padded_rows else 0]

    @cached_property
    def max_pages(self) -> int:
        """The widest block table that the plan takes."""
        return ceil_div(self.max_context, self.page_size)

    @property
    def routes(self) -> tuple[str, ...]:
        return tuple(ROUTES)

    def demands(self, route: str) -> frozenset[str]:
        """The features that a kernel must declare to serve `route`."""
        present = {
            "deterministic": self.deterministic,
            "arbitrary_scales": self.traits.scales != "pow2",
            "strided_pages": self.traits.strided_pages,
            "padded_rows": self.traits.padded_rows,
        }
        return frozenset(name for name, wanted in present.items() if wanted and ROUTES[route][0] in FEATURES[name].ops)

    def facts(self) -> dict[str, Fact]:
        """What the conditions of a matrix may ask about, besides the call's tokens and batch."""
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
