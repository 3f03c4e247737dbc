"""The attention keys of released models, as their config.json files give them."""

from typing import Any

_V32 = {
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}
_GLM = _V32 | {"num_hidden_layers": 78, "num_attention_heads": 64, "qk_nope_head_dim": 192, "index_n_heads": 32}
_V4 = {
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "max_position_embeddings": 1 << 20,
}

PRESETS: dict[str, dict[str, Any]] = {
    "deepseek-v3.2": {**_V32, "rope_scaling": {"type": "yarn", "factor": 40, "mscale_all_dim": 1.0}},
    "deepseek-v4-flash": {**_V4, "num_hidden_layers": 43, "compress_ratios": [0, 0, *[4, 128] * 20, 4]},
    "deepseek-v4-pro": {
        **_V4,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "index_topk": 1024,
        "compress_ratios": [128, *[128, 4] * 30],
    },
    "deepseek-v4.1-flash": {
        **_V4,
        "num_hidden_layers": 40,
        "index_n_heads": 32,
        "compress_ratios": [0] * 2 + [2] * 18 + [1] * 20,
        "kv_source_layer_ids": [2, 8, 14, 20],
        "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
        "candidate_source_layer_id": 20,
        "candidate_topk_blocks": 2048,
        "candidate_block_size": 8,
    },
    "glm-5": _GLM,
    "glm-5.2": {**_GLM, "index_topk_freq": 4, "index_skip_topk_offset": 3},
    "glm-5.3-flash": {
        **_GLM,
        "num_hidden_layers": 45,
        "qk_nope_head_dim": 256,
        "qk_rope_head_dim": 0,
        "index_kpool": 4,
        "linear_attn_config": {"full_attn_layers": list(range(3, 45, 4))},
    },
    "hy4": {**_GLM, "learnable_sink": True, "index_topk_freq": 4},
    "longcat-2": {
        **_V32,
        "num_hidden_layers": 76,
        "num_attention_heads": 64,
        "index_n_heads": 32,
        "index_init_tokens": 16,
        "index_local_tokens": 1024,
        "cli_factor": 2,
        "rope_scaling": {"rope_type": "deepseek_yarn", "factor": 120, "mscale_all_dim": 1},
    },
}
