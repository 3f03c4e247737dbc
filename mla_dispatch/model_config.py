"""Reads the attention geometry out of a model's config, in the forms that people have it."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mla_dispatch.errors import ConfigError, require_positive_int

PRESETS: dict[str, dict[str, Any]] = {
    "deepseek-v3.2": {
        "num_attention_heads": 128,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 2048,
        "rope_scaling": {"type": "yarn", "factor": 40, "mscale_all_dim": 1.0},
    },
    "glm-5": {
        "num_attention_heads": 64,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 2048,
    },
}


def spec_fields(source: object, tensor_parallel: int) -> dict[str, Any]:
    """The arguments of ModelSpec for one rank."""
    require_positive_int("tensor_parallel", tensor_parallel)
    config = _load(source)
    if isinstance(config.get("text_config"), Mapping):
        config = config["text_config"]
    _require_sparse_mla(config)

    heads = _whole_number(config, "num_attention_heads")
    if heads % tensor_parallel:
        divisors = ", ".join(str(n) for n in range(1, heads + 1) if heads % n == 0)
        raise ConfigError(
            f"{heads} attention heads do not divide by tensor_parallel (--tp) {tensor_parallel}; use one of {divisors}"
        )
    rope_dim = _whole_number(config, "qk_rope_head_dim", minimum=0)
    head_dim = _whole_number(config, "qk_nope_head_dim") + rope_dim
    return {
        "num_heads": heads // tensor_parallel,
        "index_heads": _whole_number(config, "index_n_heads"),
        "topk": _whole_number(config, "index_topk"),
        "softmax_scale": head_dim**-0.5 * _yarn_gain(config) ** 2,
        "kv_lora_rank": _whole_number(config, "kv_lora_rank"),
        "rope_dim": rope_dim,
        "index_dim": _whole_number(config, "index_head_dim"),
    }


def _load(source: object) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    if isinstance(source, str) and source.lower() in PRESETS:
        return PRESETS[source.lower()]
    if isinstance(source, str | os.PathLike):
        return _read(Path(source).expanduser())
    if hasattr(source, "to_dict"):
        return dict(source.to_dict())
    raise ConfigError(
        "config must be a preset name, a config.json or its folder, a dict or a transformers config, "
        f"got {type(source).__name__}"
    )


def _read(path: Path) -> Mapping[str, Any]:
    file = path / "config.json" if path.is_dir() else path
    try:
        # Given bytes, json finds the encoding and drops a byte-order mark.
        config = json.loads(file.read_bytes())
    except OSError as error:
        raise ConfigError(
            f"cannot read {file}: {error.strerror}. Give a config.json, its folder, or a preset ({', '.join(PRESETS)})"
        ) from error
    except ValueError as error:
        raise ConfigError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise ConfigError(f"{file} must hold a JSON object, got a {type(config).__name__}")
    return config


def _require_sparse_mla(config: Mapping[str, Any]) -> None:
    model_type = str(config.get("model_type", "this config"))
    if model_type.startswith("deepseek_v4") or config.get("compress_ratios"):
        raise ConfigError(
            f"{model_type} is a DeepSeek-V4 model: its compressed pools and sliding window are a different "
            "op from the sparse MLA of DeepSeek-V3.2 and GLM-5, which is all that mla-dispatch runs"
        )
    if config.get("kv_lora_rank") is None:
        raise ConfigError(
            f"{model_type} has no kv_lora_rank, so it is not an MLA model; "
            "mla-dispatch runs sparse MLA (DeepSeek-V3.2, GLM-5)"
        )
    if config.get("index_topk") is None:
        raise ConfigError(
            f"{model_type} has no index_topk, so it uses dense MLA, with no indexer; "
            "mla-dispatch runs sparse MLA (DeepSeek-V3.2, GLM-5)"
        )


def _number(config: Mapping[str, Any], key: str) -> float:
    value = config.get(key)
    if value is None:
        raise ConfigError(f"the config has no {key}; add it, or build the ModelSpec by hand")
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise ConfigError(f"the config's {key} must be a number, got {value!r}")
    return number


def _whole_number(config: Mapping[str, Any], key: str, minimum: int = 1) -> int:
    number = _number(config, key)
    if not number.is_integer() or number < minimum:
        raise ConfigError(f"the config's {key} must be a whole number of at least {minimum}, got {config[key]!r}")
    return int(number)


def _yarn_gain(config: Mapping[str, Any]) -> float:
    """YaRN's attention temperature, which these models fold into the softmax scale."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, Mapping):
        raise ConfigError(f"the config's rope_scaling must be an object or null, got {rope!r}")
    if rope.get("rope_type", rope.get("type", "default")) == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    factor = _number(rope, "factor")
    return 0.1 * _number(rope, "mscale_all_dim") * math.log(factor) + 1.0 if factor > 1 else 1.0
