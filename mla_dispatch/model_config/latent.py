"""DeepSeek-V3.2 and the models that follow it: one cached row for each token, and an indexer that picks rows."""

import math
from functools import cache
from typing import Any

from mla_dispatch.arithmetic import round_up
from mla_dispatch.errors import ConfigError
from mla_dispatch.model_config import layout
from mla_dispatch.model_config.keys import note_unknown_keys
from mla_dispatch.model_config.layers import Fields, Layer, Model, indexer_fields
from mla_dispatch.model_config.values import Config
from mla_dispatch.picking import SLOT_ALIGNMENT

HEAD_KEYS = ("num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim")
CALLERS_HEAD_KEYS = ("num_key_value_heads", "q_lora_rank", "head_dim", "v_head_dim")
HY4_POOLING = "compress_ratio", "num_attention_heads", "head_dim", "group_topk", "candidate_topk"
KEYS = (
    *("index_n_heads", "index_head_dim", "index_topk", "index_init_tokens", "index_local_tokens", "dsa_config"),
    *("index_kpool", "index_kpool_always_select_tail", "index_kpool_compress", "use_compressed_indexer"),
    *("learnable_sink", "learnable_sink_init"),
    *(f"compressed_indexer_{name}" for name in HY4_POOLING),
    *(f"swa_{name}" for name in HEAD_KEYS + CALLERS_HEAD_KEYS),
    *layout.KEYS,
)


def read(config: Config) -> Model:
    _require_sparse_mla(config)
    sparse = _head_fields(config, layout.SPARSE) | indexer_fields(config)
    with config.noting_errors():
        sparse["sinks"] = config.flag("learnable_sink", "learnable_sink_init" in config)
    for rule in (_glm_groups, _hy4_groups, _forced_tokens):
        with config.noting_errors():
            sparse |= rule(config, sparse)
    with config.noting_errors():
        config.section("dsa_config")  # if it is an object, its keys are among the others by now
    note_unknown_keys(config, KEYS)
    layers = layout.Layout(Config({}))
    with config.noting_errors():
        layers = layout.Layout(config)

    overrides = Config({})
    with config.noting_errors():
        overrides = config.section("per_layer_config")

    @cache
    def fields_of(kind: str, has_rope: bool, override: str | None) -> Fields:
        own = _overridden(config, kind, overrides.section(override).values if override else {})
        fields = _head_fields(own, kind) | {"sinks": sparse.get("sinks", False)} | ({} if has_rope else {"rope_dim": 0})
        if kind == layout.WINDOW:
            return fields | {"index_heads": 0, "topk": 0, "window": own.whole("sliding_window")}
        return sparse | fields

    def layer(number: int) -> Layer:
        kind = layers.kind(number)
        if kind == layout.LINEAR:
            return Layer(None)
        if kind == layout.DENSE:
            raise ConfigError(f"by the config's layer_types, layer {number} has dense attention, with no indexer")
        override = next((name for name in (f"{number:0{digits}}" for digits in (1, 2, 3)) if name in overrides), None)
        fields, grows = fields_of(kind, layers.has_rope(number), override), kind == layout.SPARSE
        return Layer(fields, grows and layers.owns_kv(number), grows and layers.selects(number))

    return Model(layer, layers.count, sparse)


def _require_sparse_mla(config: Config) -> None:
    name, supported = config.family or "this config", "mla-dispatch runs sparse MLA (docs/models.md lists the models)"
    if "kv_lora_rank" not in config:
        raise ConfigError(f"{name} has no kv_lora_rank, so it is not an MLA model; {supported}")
    if not any(key in config for key in ("index_topk", "index_n_heads", "index_head_dim")):
        raise ConfigError(f"{name} has no index_topk, so it uses dense MLA, with no indexer; {supported}")


def _overridden(config: Config, kind: str, own: dict[str, Any]) -> Config:
    """The keys of a layer's heads and window, where its own take the place of the model's."""
    keys = (*HEAD_KEYS, "sliding_window")
    values = {key: config.values.get(key) for key in (*keys, "rope_scaling", "rope_parameters")}
    if kind == layout.WINDOW:
        values |= {key: config.values[f"swa_{key}"] for key in HEAD_KEYS if f"swa_{key}" in config}
    for key in own:
        if key not in keys + CALLERS_HEAD_KEYS:
            raise ConfigError(f"the config's per_layer_config sets {key:.80}, which must hold for all layers")
    return Config(values | own)


def _head_fields(config: Config, kind: str) -> Fields:
    rope_dim = config.whole("qk_rope_head_dim", least=0)
    return {
        "num_heads": config.whole("num_attention_heads"),
        "softmax_scale": (config.whole("qk_nope_head_dim") + rope_dim) ** -0.5 * _yarn_gain(config, kind),
        "kv_lora_rank": config.whole("kv_lora_rank"),
        "rope_dim": rope_dim,
    }


def _yarn_gain(config: Config, kind: str) -> float:
    """YaRN's attention temperature, which these models fold into the softmax scale."""
    rope = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    for name, meaning in layout.TYPES.items():
        if meaning == kind and name in rope:
            rope = rope.section(name)
    if rope.values.get("rope_type", rope.values.get("type", "default")) == "default":
        return 1.0
    if not (rope.values.get("mscale_all_dim") and rope.flag("apply_yarn_scaling", True)):
        return 1.0
    factor = rope.number("factor")
    gain = 0.1 * rope.number("mscale_all_dim") * math.log(max(factor, 1)) + 1.0
    if not 1e-12 < abs(gain) < 1e18:
        raise rope.refusal("mscale_all_dim", "which leaves no usable softmax scale")
    return gain**2


def _glm_groups(config: Config, fields: Fields) -> Fields:
    pool, budget = config.whole("index_kpool", 1), fields["topk"]
    if pool == 1:
        return {}
    if not config.flag("index_kpool_always_select_tail", True):
        raise config.refusal("index_kpool_always_select_tail", "and plan.select appends the tail of index_kpool")
    # Rows have room for the tail even if the rule is refused below: the caller's own indexer may fill them.
    fields["topk"] = round_up(budget + pool - 1, SLOT_ALIGNMENT)
    if not config.flag("index_kpool_compress", True):
        raise config.refusal("index_kpool_compress", "and plan.select takes index_kpool only with pooled keys")
    _require_groups(config, "index_kpool", pool, budget)
    return {"index_ratio": pool, "index_groups": "tail", "index_budget": budget}


def _hy4_groups(config: Config, fields: Fields) -> Fields:
    if not config.flag("use_compressed_indexer", "compressed_indexer_compress_ratio" in config):
        return {}
    if "index_groups" in fields:
        raise config.refusal("use_compressed_indexer", "and index_kpool pools the keys by another rule")
    ratio, topk = config.whole("compressed_indexer_compress_ratio", 4, least=2), fields["topk"]
    _require_groups(config, "compressed_indexer_compress_ratio", ratio, topk)
    if config.whole("compressed_indexer_group_topk", topk // ratio) * ratio != topk:
        raise config.refusal("compressed_indexer_group_topk", f"and index_topk holds {topk // ratio} groups")
    return {
        "index_ratio": ratio,
        "index_groups": "own",
        "index_heads": config.whole("compressed_indexer_num_attention_heads", fields["index_heads"]),
        "index_dim": config.whole("compressed_indexer_head_dim", fields["index_dim"]),
    }


def _require_groups(config: Config, key: str, size: int, budget: int) -> None:
    if budget % size or budget < 2 * size:
        raise config.refusal(key, f"and an index_topk of {budget} is not two or more whole groups of {size}")


def _forced_tokens(config: Config, fields: Fields) -> Fields:
    first, last = (config.whole(key, 0, least=0) for key in ("index_init_tokens", "index_local_tokens"))
    key = "index_local_tokens" if last else "index_init_tokens"
    if (first or last) and "index_groups" in fields:
        raise config.refusal(key, "and no known model forces tokens among pooled keys")
    if first + last > fields["topk"]:
        raise config.refusal(key, f"and the {first + last} forced tokens do not fit index_topk")
    return {"index_first": first, "index_last": last}
