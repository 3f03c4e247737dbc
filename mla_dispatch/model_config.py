"""Reads the attention geometry out of a model's config, in the forms that people have it."""

import math
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mla_dispatch.documents import read_object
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

NESTING_KEYS = ("text_config", "llm_config", "language_config")
MOST_RANKS = 1024
SELECTION_ALIGNMENT = 128  # engines round a pooled indexer's selection up to this


def spec_fields(source: object, tensor_parallel: int) -> dict[str, Any]:
    """The arguments of ModelSpec for one rank."""
    require_positive_int("tensor_parallel", tensor_parallel)
    config = _load(source)
    for key in NESTING_KEYS:
        if config.get(key) is not None and not isinstance(config[key], str):
            config = _load(config[key], key)
    _require_sparse_mla(config)
    if "learnable_sink_init" in config:
        warnings.warn(
            "this model has attention sinks, and plan.attend has none. Ask it for the LSE, and multiply its output "
            "by sigmoid(lse - sink)",
            stacklevel=3,
        )

    rope_dim = _whole_number(config, "qk_rope_head_dim", minimum=0)
    head_dim = _whole_number(config, "qk_nope_head_dim") + rope_dim
    return {
        "num_heads": heads_per_rank(_whole_number(config, "num_attention_heads"), tensor_parallel),
        "index_heads": _whole_number(config, "index_n_heads"),
        "topk": _selection_width(config),
        "softmax_scale": head_dim**-0.5 * _yarn_gain(config) ** 2,
        "kv_lora_rank": _whole_number(config, "kv_lora_rank"),
        "rope_dim": rope_dim,
        "index_dim": _whole_number(config, "index_head_dim"),
    }


def heads_per_rank(heads: int, tensor_parallel: int) -> int:
    if heads % tensor_parallel:
        divisors = ", ".join(str(n) for n in range(1, min(heads, MOST_RANKS) + 1) if heads % n == 0)
        raise ConfigError(
            f"{heads} attention heads do not divide by tensor_parallel (--tp) {tensor_parallel}; use one of {divisors}"
        )
    return heads // tensor_parallel


def _load(source: object, name: str = "config") -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    if isinstance(source, str) and source.strip().lower() in PRESETS:
        return PRESETS[source.strip().lower()]
    if isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source))
        advice = f"Give a local config.json, its folder, or a preset ({', '.join(PRESETS)})"
        return read_object(path / "config.json" if os.path.isdir(path) else path, advice)
    if hasattr(source, "to_dict") and not isinstance(source, type):
        return dict(source.to_dict())
    raise ConfigError(
        f"{name} must be a preset name, a config.json or its folder, a dict or a transformers config, "
        f"got {type(source).__name__}"
    )


def _require_sparse_mla(config: Mapping[str, Any]) -> None:
    model_type = str(config.get("model_type") or "this config")
    supported = "mla-dispatch runs the sparse MLA of DeepSeek-V3.2 and GLM-5"
    if model_type.startswith("deepseek_v4") or config.get("compress_ratios") or config.get("compress_rates"):
        raise ConfigError(
            f"{model_type} is a DeepSeek-V4 model, whose compressed pools and sliding window are a different op; "
            f"{supported}"
        )
    if config.get("kv_lora_rank") is None:
        raise ConfigError(f"{model_type} has no kv_lora_rank, so it is not an MLA model; {supported}")
    if all(config.get(key) is None for key in ("index_topk", "index_n_heads", "index_head_dim")):
        raise ConfigError(f"{model_type} has no index_topk, so it uses dense MLA, with no indexer; {supported}")


def _selection_width(config: Mapping[str, Any]) -> int:
    """How many slots a row of `attend` holds."""
    topk = _whole_number(config, "index_topk")
    pool = 1 if config.get("index_kpool") is None else _whole_number(config, "index_kpool")
    if pool == 1:
        return topk
    if config.get("index_kpool_always_select_tail", True):
        topk = math.ceil((topk + pool - 1) / SELECTION_ALIGNMENT) * SELECTION_ALIGNMENT
    warnings.warn(
        f"this model's indexer pools its keys (index_kpool is {pool}), and plan.select does not. Select with the "
        f"model's own indexer, and give plan.attend rows of {topk} slots, padded with -1",
        stacklevel=4,
    )
    return topk


def _number(config: Mapping[str, Any], key: str) -> float:
    value = config.get(key)
    if value is None:
        raise ConfigError(f"the config has no {key}; add it, or build the ModelSpec by hand")
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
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
