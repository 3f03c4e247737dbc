"""Finds a model's config in the forms that people have it, and gives its keys their Hugging Face names."""

import os
from collections.abc import Mapping
from typing import Any

from mla_dispatch.documents import expand_home, read_object
from mla_dispatch.errors import ConfigError
from mla_dispatch.model_config.presets import PRESETS
from mla_dispatch.model_config.values import Config

NESTING_KEYS = ("text_config", "llm_config", "language_config")
INHERITED = ("index_", "dsa_config", "learnable_sink", "model_type")  # beginnings of keys that a wrapper may hold
SYNONYMS = {
    "n_heads": "num_attention_heads",
    "n_layers": "num_hidden_layers",
    "rope_head_dim": "qk_rope_head_dim",
    "index_num_heads": "index_n_heads",
    "window_size": "sliding_window",
    "sliding_window_size": "sliding_window",
    "index_source_layers": "index_source_layer_ids",
    "candidate_source_layer": "candidate_source_layer_id",
}
# What a family's own code assumes of a config that leaves the key out.
IMPLIED: dict[str, dict[str, Any]] = {
    "hy_v4": {"learnable_sink": True},
    "hy_v4_flash": {"use_compressed_indexer": True, "sliding_window": 512},
}
DEEPSEEK_YARN = {"rope_factor": 40, "mscale": 1.0, "original_seq_len": 4096, "max_seq_len": 16384}


def load(source: object) -> Config:
    values = _mapping(source, "config")
    for key in NESTING_KEYS:
        if values.get(key) is not None and not isinstance(values[key], str):
            inherited = {name: value for name, value in values.items() if name.startswith(INHERITED)}
            values = inherited | _mapping(values[key], key)
    if isinstance(values.get("dsa_config"), Mapping):
        values = _mapping(values["dsa_config"], "dsa_config") | values
    config = Config(values)
    for family, implied in IMPLIED.items():
        if config.family.startswith(family):
            config.values = implied | config.values
    if "n_heads" in values and "num_attention_heads" not in values:
        config.values = _deepseek_rope(Config(DEEPSEEK_YARN | values)) | config.values
    for synonym, name in SYNONYMS.items():
        if synonym in values and config.values.setdefault(name, values[synonym]) is values[synonym]:
            del config.values[synonym]
    return config


def _mapping(source: object, name: str) -> dict[str, Any]:
    """Without the keys that are null."""
    if isinstance(source, str) and source.strip().lower() in PRESETS:
        source = PRESETS[source.strip().lower()]
    elif isinstance(source, str | os.PathLike):
        path = expand_home(source)
        advice = f"Give a local config.json, its folder, or a preset ({', '.join(PRESETS)})"
        source = read_object(path / "config.json" if os.path.isdir(path) else path, advice)
    elif hasattr(source, "to_dict") and not isinstance(source, type | Mapping):
        source = dict(source.to_dict())
    if not isinstance(source, Mapping):
        raise ConfigError(
            f"{name} must be a preset name, a config.json or its folder, a dict or a transformers config, "
            f"got {type(source).__name__}"
        )
    return {key: value for key, value in source.items() if isinstance(key, str) and value is not None}


def _deepseek_rope(config: Config) -> dict[str, Any]:
    """DeepSeek's inference code keeps YaRN in flat keys, and applies it by default."""
    factor, original = config.number("rope_factor"), config.number("original_seq_len")
    stretched = config.number("max_seq_len") > original
    scaling = {"type": "yarn", "factor": factor, "mscale_all_dim": config.number("mscale") * stretched}
    return {"rope_scaling": scaling, "max_position_embeddings": original * factor // 1}
