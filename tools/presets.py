"""Configs with one rank's attention at a model's real widths, and as little else as the engines will build."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

Config = dict[str, Any]

COMMON = {
    "dtype": "bfloat16",
    "vocab_size": 4096,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "max_position_embeddings": 163840,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000},
    "num_nextn_predict_layers": 1,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0),
}
WIDTHS = ("hidden_size", "intermediate_size", "q_lora_rank", "qk_nope_head_dim", "v_head_dim", "index_n_heads")
COMPRESSED = {
    "hidden_size": 4096,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_lora_rank": 1024,
    "index_topk": 512,
    "sliding_window": 128,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rms_norm_eps": 1e-6,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 2,
    # These models have no dense MLP. Every token takes every expert, so that routing adds no noise.
    "n_routed_experts": 8,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "moe_intermediate_size": 128,
    "norm_topk_prob": True,
    "topk_method": "noaux_tc",
    "swiglu_limit": 10.0,
    "hidden_act": "silu",
}
HEADS_IN_A_GROUP = 8


def preset_config(name: str, heads: int, layers: int) -> Config:
    architecture, model_type, make = PRESETS[name]
    config = COMMON | {"num_attention_heads": heads, "num_hidden_layers": layers} | make(heads, layers)
    if model_type == "deepseek_v41":
        config = {"dtype": config["dtype"], "text_config": config | {"model_type": "deepseek_v41_text"}}
    return config | {"architectures": [architecture], "model_type": model_type}


def _latent(widths: tuple[int, ...], heads: int, layers: int) -> Config:
    config: Config = {"kv_lora_rank": 512, "index_topk": 2048, "num_key_value_heads": heads}
    config |= {"first_k_dense_replace": 99, "mlp_layer_types": ["dense"] * layers}
    return config | {"layer_types": ["deepseek_sparse_attention"] * layers} | dict(zip(WIDTHS, widths, strict=True))


def _pooled(heads: int, layers: int) -> Config:
    config = _latent((4096, 1536, 1536, 256, 256, 32), heads, layers)
    config |= {"qk_rope_head_dim": 0, "index_kpool": 4, "indexer_rope_interleave": True, "mla_use_nope": True}
    config |= {"layer_types": _cycle(("full_attention", "linear_attention"), layers), "linear_num_heads": heads}
    return config | {"mhc": False}


def _v4(heads: int, layers: int) -> Config:
    config = COMPRESSED | {"o_groups": max(1, heads // HEADS_IN_A_GROUP), "index_n_heads": 64, "num_hash_layers": 0}
    return config | {"compress_ratios": [0, *_cycle((4, 128), layers - 1)]}


def _v41(heads: int, layers: int) -> Config:
    """A window alone, ratio 2 up to the middle, then ratio 1, whose first layer makes the others' candidates."""
    middle = max(2, layers // 2)
    config = _v4(heads, layers) | {"compress_ratios": [0] + [2] * (middle - 1) + [1] * (layers - middle)}
    config |= {"kv_source_layer_ids": [1, middle], "index_source_layer_ids": [1, *range(middle, layers)]}
    config |= {"candidate_source_layer_id": middle, "candidate_topk_blocks": 2048, "candidate_block_size": 8}
    return config | {"index_n_heads": 32}


def _cycle(kinds: tuple[Any, ...], layers: int) -> list[Any]:
    return list(itertools.islice(itertools.cycle(kinds), layers))


PRESETS: dict[str, tuple[str, str, Callable[[int, int], Config]]] = {
    "deepseek-v3.2": ("DeepseekV32ForCausalLM", "deepseek_v32", partial(_latent, (7168, 2304, 1536, 128, 128, 64))),
    "glm-5": ("GlmMoeDsaForCausalLM", "glm_moe_dsa", partial(_latent, (6144, 1536, 2048, 192, 256, 32))),
    "hy4": ("HYV4ForCausalLM", "hy_v4", partial(_latent, (2816, 864, 1536, 192, 256, 32))),
    "glm-5.3-flash": ("Glm5NextForCausalLM", "glm5_next_text", _pooled),
    "deepseek-v4": ("DeepseekV4ForCausalLM", "deepseek_v4", _v4),
    "deepseek-v4.1": ("DeepseekV41ForCausalLM", "deepseek_v41", _v41),
}
