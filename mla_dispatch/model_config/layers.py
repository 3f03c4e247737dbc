"""What the readers of the two lines of models have in common."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mla_dispatch.model_config.values import MOST_LAYERS, Config

Fields = dict[str, Any]  # the arguments of ModelSpec, with the heads of all ranks


class Layer(NamedTuple):
    fields: Fields | None  # None: linear attention
    owns_kv: bool = False  # a cache that grows with the context
    owns_index: bool = False


class Model(NamedTuple):
    layer: Callable[[int], Layer]
    depth: int  # the number of layers; 0 if the config does not say
    usual: Fields | None = None  # the kind that is meant when no layer is given


def layer_count(config: Config) -> int:
    longcat = config.family.startswith("longcat") or "zero_expert_num" in config or "cli_factor" in config
    if longcat and "num_layers" in config:  # each of its blocks attends twice
        return 2 * config.whole("num_layers", most=MOST_LAYERS // 2)
    return config.whole("num_hidden_layers", 0, most=MOST_LAYERS)


def indexer_fields(config: Config) -> Fields:
    return {
        "index_heads": config.whole("index_n_heads"),
        "topk": config.whole("index_topk"),
        "index_dim": config.whole("index_head_dim"),
    }
