"""The attention geometry of one rank of a model."""

import math
from dataclasses import dataclass
from typing import Self

from mla_dispatch.errors import ConfigError, require_positive_int
from mla_dispatch.model_config import spec_fields


@dataclass(frozen=True)
class ModelSpec:
    """`num_heads` counts this rank's heads. The indexer is replicated, so `index_heads` counts them all."""

    num_heads: int
    index_heads: int
    topk: int
    softmax_scale: float
    kv_lora_rank: int = 512
    rope_dim: int = 64
    index_dim: int = 128

    def __post_init__(self) -> None:
        for name in ("num_heads", "index_heads", "topk", "kv_lora_rank", "index_dim"):
            require_positive_int(name, getattr(self, name))
        if type(self.rope_dim) is not int or self.rope_dim < 0 or self.rope_dim % 2:
            raise ConfigError(f"rope_dim must be 0 or a positive even integer, got {self.rope_dim!r}")
        scale = self.softmax_scale
        if isinstance(scale, bool) or not isinstance(scale, int | float) or not 0 < scale < math.inf:
            raise ConfigError(f"softmax_scale must be a positive finite number, got {scale!r}")
        object.__setattr__(self, "softmax_scale", float(scale))

    @property
    def head_dim(self) -> int:
        """The width of an absorbed query: latent, then RoPE."""
        return self.kv_lora_rank + self.rope_dim

    @classmethod
    def from_config(cls, config: object, tensor_parallel: int = 1) -> Self:
        """From a preset name, a config.json or its folder, a dict, or a transformers config."""
        return cls(**spec_fields(config, tensor_parallel))
