"""Everything about the work that may change which kernel runs it."""

from dataclasses import KW_ONLY, dataclass, fields
from functools import cached_property
from typing import Any, Literal, NamedTuple

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.errors import ConfigError, require_positive_int
from mla_dispatch.facts import FEATURES, INDEX_FP8, ROUTES, Fact, Scales
from mla_dispatch.formats import INDEX_LAYOUTS, KV_LAYOUTS, IndexLayout, KVLayout
from mla_dispatch.picking import EVERY_TOKEN, Picking, Visibility
from mla_dispatch.spec import ModelSpec, picking_of

LIMITS = {
    "max_tokens": 1 << 22,
    "max_context": 1 << 24,
    "page_size": 1 << 16,
    "topk": 1 << 16,
    "num_heads": 1 << 10,
    "index_heads": 1 << 10,
    "kv_lora_rank": 1 << 14,
    "rope_dim": 1 << 14,
    "index_dim": 1 << 14,
    "window": 1 << 16,
    "index_ratio": 1 << 12,
    "candidate_blocks": 1 << 16,
    "candidate_block_size": 1 << 8,
}
UNSHARDED_RULES = {"window": 0, "index_ratio": 1, "index_first": 0, "index_last": 0, "candidate_blocks": 0}


class CacheTraits(NamedTuple):
    """How an engine's cache may differ from one that we allocate. Each set of traits is routed apart."""

    scales: Scales = "pow2"
    strided_pages: bool = False
    padded_rows: bool = False
    other_page_size: bool = False

    def with_window(self, window: "CacheTraits") -> "CacheTraits":
        """What a kernel that reads both pools must take. A window's pages may always be of any size."""
        scales = window.scales if self.scales == "pow2" else self.scales
        return self._replace(scales=scales, strided_pages=self.strided_pages or window.strided_pages)


class Shard(NamedTuple):
    kind: Literal["indexer", "context"]
    rank: int
    world: int
    interleave: int = 1


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """The options of `plan` that reach the kernels as they were given, with their defaults."""

    page_size: int = 64
    max_tokens: int = 256
    max_context: int = 131072
    deterministic: bool = False
    batch_invariant: bool = False

    def plan_options(self) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in fields(PlanOptions)}


@dataclass(frozen=True)
class Problem(PlanOptions):
    spec: ModelSpec
    cache_format: str
    index_format: str = INDEX_FP8
    traits: CacheTraits = CacheTraits()  # noqa: RUF009 (immutable)
    _: KW_ONLY
    shard: Shard | None = None  # with "context", spec has the heads of all ranks
    other_picking: Picking | None = None  # for a top-k over something else than the indexer's scores

    def __post_init__(self) -> None:
        spec = self.spec
        for name, limit in LIMITS.items():
            value = getattr(spec if hasattr(spec, name) else self, name)
            if not hasattr(spec, name):
                require_positive_int(name, value)
            if value > limit:
                raise ConfigError(f"{name} is {value:,}, above the limit of {limit:,}")
        if self.batch_invariant:
            object.__setattr__(self, "deterministic", True)
        if self.page_size % self.tokens_per_key:
            raise ConfigError(f"page_size must hold whole groups of {spec.index_ratio} tokens, got {self.page_size}")
        rules = [f"{name}={getattr(spec, name)}" for name, off in UNSHARDED_RULES.items() if getattr(spec, name) != off]
        if rules and self.shard and self.shard.kind == "context":
            raise ConfigError(f"shard='context' does not serve a model with {', '.join(rules)}; use shard='indexer'")
        _ = self.kv_layout, self.index_layout  # each refuses widths that it cannot hold
        _ = self.tokens_per_row  # torch.compile reads it, and cannot trace its first use

    @cached_property
    def kv_layout(self) -> KVLayout:
        return KV_LAYOUTS[self.cache_format](self.spec.kv_lora_rank, self.spec.rope_dim)

    @cached_property
    def index_layout(self) -> IndexLayout:
        return INDEX_LAYOUTS[self.index_format](self.spec.index_dim, self.page_size // self.tokens_per_key)

    @property
    def row_bytes(self) -> int:
        return self.kv_layout.accepted_row_bytes[-1 if self.traits.padded_rows else 0]

    @cached_property
    def max_pages(self) -> int:
        """The widest block table that the plan takes."""
        return ceil_div(self.max_context, self.page_size)

    @property
    def window(self) -> int:
        """The most slots in attend's second list. A layer that has only a window reads it as the first."""
        return self.spec.window if self.spec.topk else 0

    @cached_property
    def tokens_per_key(self) -> int:
        """How many slots share a key of the indexer's cache."""
        return self.spec.index_ratio if self.spec.index_groups else 1

    @cached_property
    def tokens_per_row(self) -> int:
        """How many tokens share a slot."""
        return self.spec.index_ratio // self.tokens_per_key

    @cached_property
    def share(self) -> Visibility:
        """The tokens that this rank holds."""
        if self.shard is None or self.shard.kind != "context" or self.shard.world == 1:
            return EVERY_TOKEN
        _, rank, world, interleave = self.shard
        return Visibility(world * interleave, rank * interleave, interleave)

    @cached_property
    def storage(self) -> Visibility:
        """Tokens -> the slots that they take here."""
        return Visibility.every(self.tokens_per_row) if self.share == EVERY_TOKEN else self.share

    @cached_property
    def picking(self) -> Picking:
        picking = self.other_picking or picking_of(self.spec)
        return picking if self.share == EVERY_TOKEN else picking._replace(visibility=self.share)

    @property
    def visibility(self) -> Visibility:
        """Tokens -> the indexer's keys that they see here."""
        return self.picking.visibility

    @property
    def candidate_columns(self) -> int:
        return self.spec.candidate_blocks * self.spec.candidate_block_size

    @property
    def routes(self) -> tuple[str, ...]:
        if not self.spec.index_heads:
            return "write", "attend"
        return tuple(route for route in ROUTES if route != "scores.candidates" or self.candidate_columns)

    @cached_property
    def features(self) -> frozenset[str]:
        spec, traits = self.spec, self.traits
        present = {
            "deterministic": self.deterministic,
            "arbitrary_scales": traits.scales != "pow2",
            "strided_pages": traits.strided_pages,
            "padded_rows": traits.padded_rows,
            "batch_invariant": self.batch_invariant,
            "other_page_size": traits.other_page_size,
            "other_value_dim": spec.value_dim != spec.kv_lora_rank,
            "sinks": spec.sinks,
            "window": self.window,
            "visibility": self.visibility != EVERY_TOKEN,
            "groups": spec.index_groups,
            "forced": spec.index_first or spec.index_last,
        }
        return frozenset(name for name, wanted in present.items() if wanted)

    def demands(self, route: str) -> frozenset[str]:
        """The features that a kernel must declare to serve `route`."""
        op, kind = ROUTES[route]
        wanted = {*self.features}
        if kind == "candidates":
            wanted.add("candidates")
        if op == "top_k" and self.candidate_columns:  # it picks the blocks too
            wanted |= {"visibility", "forced"}
        return frozenset(name for name in wanted if op in FEATURES[name].ops)

    def facts(self) -> dict[str, Fact]:
        """What the conditions of a matrix may ask about, besides the call's tokens and batch."""
        return {
            "num_heads": self.spec.num_heads,
            "index_heads": self.spec.index_heads,
            "topk": self.spec.slot_width,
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
            "value_dim": int(self.spec.value_dim),
            "window": self.window,
            "index_page_size": self.index_layout.page_size,
            "candidate_blocks": self.spec.candidate_blocks,
            "candidate_block_size": self.spec.candidate_block_size,
        }
