"""Reads the kinds of attention layer out of a model's config. docs/models.md says which keys count."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

from mla_dispatch.errors import ConfigError, require_positive_int
from mla_dispatch.model_config import compressed, latent
from mla_dispatch.model_config.layers import Fields, Model
from mla_dispatch.model_config.presets import PRESETS
from mla_dispatch.model_config.source import load
from mla_dispatch.model_config.values import MOST_LAYERS, Config, shown

__all__ = ["PRESETS", "heads_per_rank", "kinds_of", "spec_fields"]

MOST_RANKS = 1024
MOST_LISTED = 6
KIND_KEYS = (
    *("compress_ratios", "layer_types", "sliding_window", "linear_attn_config"),
    *("no_rope_layers", "nope_layer_flags", "per_layer_config"),
)


class Kind(NamedTuple):
    fields: Fields
    name: str
    layers: tuple[int, ...]
    kv_pools: int
    index_pools: int


def spec_fields(source: object, tensor_parallel: int, layer: int | None = None) -> Fields:
    """The arguments of ModelSpec for one rank."""
    config, model = _read(source, tensor_parallel)
    if layer is not None:
        fields = _layer_fields(config, model, layer)
        _report(config, refuse=True)
        return _on_one_rank(fields, tensor_parallel)
    kinds = _kinds(config, model)
    fields = model.usual or kinds[0].fields
    if any(_differs(kind.fields, fields) for kind in kinds):
        listed = "; ".join(f"{kind.name} (layer {_listed(kind.layers)})" for kind in kinds[:MOST_LISTED])
        config.unhonoured.append(
            f"by its {_kinds_key(config)}, this model has several kinds of layer: {listed}. Choose one with layer="
        )
    _report(config, refuse=model.usual is None)
    return _on_one_rank(fields, tensor_parallel)


def kinds_of(source: object, tensor_parallel: int) -> list[Kind]:
    """In the order of their first layers."""
    config, model = _read(source, tensor_parallel)
    kinds = _kinds(config, model)
    _report(config, refuse=model.usual is None)
    return [kind._replace(fields=_on_one_rank(kind.fields, tensor_parallel)) for kind in kinds]


def heads_per_rank(heads: int, tensor_parallel: int) -> int:
    if heads % tensor_parallel:
        divisors = ", ".join(str(n) for n in range(1, min(heads, MOST_RANKS) + 1) if heads % n == 0)
        raise ConfigError(
            f"{heads} attention heads do not divide by tensor_parallel (--tp) {shown(tensor_parallel)}; "
            f"use one of {divisors}"
        )
    return heads // tensor_parallel


def _read(source: object, tensor_parallel: int) -> tuple[Config, Model]:
    require_positive_int("tensor_parallel", tensor_parallel)
    config = load(source)
    return config, compressed.read(config) if compressed.describes(config) else latent.read(config)


def _report(config: Config, refuse: bool) -> None:
    """A V3.2-style config is read even so when no layer is given: its caller may apply the rest in its own code."""
    sentences = list(dict.fromkeys(config.unhonoured))
    if sentences and refuse:
        raise ConfigError("; ".join(sentences[:MOST_LISTED]))
    for sentence in sentences[:MOST_LISTED]:
        warnings.warn(f"the spec leaves something out: {sentence}", stacklevel=4)


def _layer_fields(config: Config, model: Model, layer: int) -> Fields:
    drafts = config.whole("num_nextn_predict_layers", 0, least=0)
    end = min(model.depth + drafts, MOST_LAYERS) if model.depth else MOST_LAYERS
    if isinstance(layer, bool) or not isinstance(layer, int) or not 0 <= layer < end:
        raise ConfigError(f"layer must be an integer from 0 to {end - 1}, got {shown(layer)}")
    fields = model.layer(layer).fields
    if fields is None:
        sparse = _listed(number for kind in _kinds(config, model) for number in kind.layers)
        raise ConfigError(f"by the config's {_kinds_key(config)}, layer {layer} has linear attention; MLA has {sparse}")
    return fields


def _kinds(config: Config, model: Model) -> list[Kind]:
    kinds: dict[frozenset[object], Kind] = {}
    for number in range(model.depth):
        with config.noting_errors():
            fields, owns_kv, owns_index = model.layer(number)
            if fields is not None:
                key = frozenset(fields.items())
                _, name, layers, kv, index = kinds.get(key) or Kind(fields, _name(fields), (), 0, 0)
                kinds[key] = Kind(fields, name, (*layers, number), kv + owns_kv, index + owns_index)
    if not kinds and model.usual:
        return [Kind(model.usual, _name(model.usual), (), 0, 0)]
    if not kinds:
        _report(config, refuse=True)
    return list(kinds.values())


def _name(fields: Fields) -> str:
    if not fields["topk"]:
        return "window only"
    ratio = fields.get("index_ratio", 1)
    parts = {
        "top-k" if fields["index_heads"] else "all entries": True,
        f"groups of {ratio}" if "index_groups" in fields else f"ratio {ratio}": "index_ratio" in fields,
        "candidates": "candidate_blocks" in fields,
        "no RoPE": not fields["rope_dim"],
    }
    return ", ".join(part for part, holds in parts.items() if holds)


def _differs(one: Fields, other: Fields) -> bool:
    return any((one.get(name) or 0) != (other.get(name) or 0) for name in one | other)


def _kinds_key(config: Config) -> str:
    return " and ".join(key for key in KIND_KEYS if config.values.get(key))


def _listed(layers: Iterable[int]) -> str:
    numbers = sorted(layers)
    return ", ".join(map(str, numbers[:MOST_LISTED])) + ", ..." * (len(numbers) > MOST_LISTED)


def _on_one_rank(fields: Fields, tensor_parallel: int) -> Fields:
    return fields | {"num_heads": heads_per_rank(fields["num_heads"], tensor_parallel)}
