"""The attention geometry of one kind of layer, on one rank of a model."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple, Self

from mla_dispatch.arithmetic import round_up
from mla_dispatch.errors import ConfigError, require_positive_int
from mla_dispatch.model_config import kinds_of, spec_fields
from mla_dispatch.picking import SLOT_ALIGNMENT, Picking, Visibility

MAY_BE_ZERO = (
    "index_heads",
    "topk",
    "window",
    "index_budget",
    "index_first",
    "index_last",
    "candidate_blocks",
    "candidate_block_size",
)


class _AsLatent(int):
    """A value_dim that was left out, so that it follows kv_lora_rank through `dataclasses.replace`."""


@dataclass(frozen=True)
class ModelSpec:
    """`num_heads` counts this rank's heads. The indexer is replicated, so `index_heads` counts them all.

    docs/api.md describes the fields.
    """

    num_heads: int
    index_heads: int
    topk: int
    softmax_scale: float
    kv_lora_rank: int = 512
    rope_dim: int = 64
    index_dim: int = 128
    _: KW_ONLY
    value_dim: int = _AsLatent()
    sinks: bool = False
    window: int = 0
    index_ratio: int = 1
    index_groups: Literal["tail", "own"] | None = None
    index_budget: int = 0  # the tokens that picked groups may hold, where topk already has room for the tail
    index_first: int = 0
    index_last: int = 0
    candidate_blocks: int = 0
    candidate_block_size: int = 0

    def __post_init__(self) -> None:
        for name in ("num_heads", "kv_lora_rank", "index_dim", "index_ratio"):
            require_positive_int(name, getattr(self, name))
        for name in MAY_BE_ZERO:
            if isinstance(value := getattr(self, name), bool) or not isinstance(value, int) or value < 0:
                raise ConfigError(f"{name} must be 0 or a positive integer, got {value!r}")
        if type(self.rope_dim) is not int or self.rope_dim < 0 or self.rope_dim % 2:
            raise ConfigError(f"rope_dim must be 0 or a positive even integer, got {self.rope_dim!r}")
        scale = self.softmax_scale
        if isinstance(scale, bool) or not isinstance(scale, int | float) or not 0 < scale < 1e38:
            raise ConfigError(f"softmax_scale must be a positive finite number, got {scale!r}")
        object.__setattr__(self, "softmax_scale", float(scale))
        if self.value_dim is None or isinstance(self.value_dim, _AsLatent):
            object.__setattr__(self, "value_dim", _AsLatent(self.kv_lora_rank))
        self._check_attention()
        self._check_selection()

    @property
    def head_dim(self) -> int:
        """The width of an absorbed query: latent, then RoPE."""
        return self.kv_lora_rank + self.rope_dim

    @property
    def slot_width(self) -> int:
        """Of the rows that `select` gives, and the most that `attend` takes."""
        if self.index_groups != "tail":
            return self.topk or self.window
        needed = (self.index_budget or self.topk) + self.index_ratio - 1
        return self.topk if needed <= self.topk else round_up(needed, SLOT_ALIGNMENT)

    @classmethod
    def from_config(cls, config: object, tensor_parallel: int = 1, *, layer: int | None = None) -> Self:
        """From a preset name, a config.json or its folder, a dict, or a transformers config. See docs/models.md."""
        return cls(**spec_fields(config, tensor_parallel, layer))

    def _check_attention(self) -> None:
        require_positive_int("value_dim", self.value_dim)
        if self.value_dim > self.head_dim:
            raise ConfigError(f"value_dim is {self.value_dim}, and a row has kv_lora_rank + rope_dim = {self.head_dim}")
        if not isinstance(self.sinks, bool):
            raise ConfigError(f"sinks must be True or False, got {self.sinks!r}; the values go to attend's sink=")
        if not self.topk and (self.index_heads or not self.window):
            raise ConfigError(
                "topk must be a positive integer, got 0; only a layer with a window and no indexer has none"
            )

    def _check_selection(self) -> None:
        groups, ratio, budget = self.index_groups, self.index_ratio, self.index_budget or self.topk
        if not (groups is None or isinstance(groups, str)) or groups not in (None, "tail", "own"):
            raise ConfigError(f"index_groups must be None, 'tail' or 'own', got {groups!r}")
        rules = [
            name for name in ("index_groups", "index_first", "index_last", "candidate_blocks") if getattr(self, name)
        ]
        if rules and not self.index_heads:
            raise ConfigError(f"{rules[0]} is a rule of selection, and index_heads is 0; leave it out")
        if groups and (ratio < 2 or budget % ratio or budget < 2 * ratio):
            raise ConfigError(
                f"index_groups needs an index_ratio of at least 2, and a topk of two or more whole groups; got {ratio} "
                f"and {budget}"
            )
        if self.index_budget and (groups != "tail" or budget > self.topk):
            raise ConfigError("index_budget goes with index_groups='tail', and is at most topk; leave it out")
        if self.index_first + self.index_last > self.topk:
            raise ConfigError(f"index_first and index_last lie inside topk, so their sum is at most {self.topk}")
        if bool(self.candidate_blocks) != bool(self.candidate_block_size):
            raise ConfigError("candidate_blocks and candidate_block_size go together; give both, or neither")
        if len({name.replace("last", "first") for name in rules}) > 1:
            raise ConfigError(f"no known model combines {rules[0]} with {rules[-1]}, so their joint rule is undefined")
        if (self.index_first or self.index_last) and ratio > 1:
            raise ConfigError("index_first and index_last count tokens, so they need an index_ratio of 1")


class LayerKind(NamedTuple):
    """The layers of a model that one plan serves. Where the spec has a window, each has a pool for that too."""

    spec: ModelSpec
    name: str
    layers: tuple[int, ...]  # empty if the config does not count its layers
    kv_pools: int  # how many of them own a cache that grows with the context; the others share those
    index_pools: int

    @property
    def ratio(self) -> int:
        """Tokens for each row of the growing cache, or 0 if there is none."""
        return 0 if not self.spec.topk else 1 if self.spec.index_groups else self.spec.index_ratio


def layer_kinds(config: object, tensor_parallel: int = 1) -> tuple[LayerKind, ...]:
    """In the order of their first layers. Layers with linear attention are in none."""
    kinds = kinds_of(config, tensor_parallel)
    return tuple(LayerKind(ModelSpec(**kind.fields), *kind[1:]) for kind in kinds)


def picking_of(spec: ModelSpec) -> Picking:
    ratio, own = spec.index_ratio, spec.index_groups == "own"
    visibility = Visibility.every(ratio, lag=int(own))
    if spec.index_groups:
        return Picking((spec.index_budget or spec.topk) // ratio - own, spec.slot_width, visibility, group=ratio)
    return Picking(spec.topk, spec.topk, visibility, spec.index_first, spec.index_last)
