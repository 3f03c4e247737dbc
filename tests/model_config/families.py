"""Configs in the spellings of each family, beside the presets."""

from mla_dispatch.model_config import PRESETS

V32, GLM, V4, V41 = (PRESETS[name] for name in ("deepseek-v3.2", "glm-5", "deepseek-v4-flash", "deepseek-v4.1-flash"))


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


FAMILIES = {
    **PRESETS,
    "v4, DeepSeek's own": {
        **without(V4, "num_attention_heads", "qk_rope_head_dim", "sliding_window", "max_position_embeddings"),
        "n_heads": 64,
        "rope_head_dim": 64,
        "window_size": 128,
        "original_seq_len": 65536,
        "rope_factor": 16,
    },
    "v4, SGLang's": {**without(V4, "head_dim"), "kv_lora_rank": 512, "qk_nope_head_dim": 448, "v_head_dim": 512},
    "hy4-flash": {
        **GLM,
        "model_type": "hy_v4_flash_text",
        "num_hidden_layers": 4,
        "num_attention_heads": 32,
        "swa_num_attention_heads": 64,
        "layer_types": ["sliding_attention", "deepseek_sparse_attention"] * 2,
        "compressed_indexer_num_attention_heads": 16,
        "compressed_indexer_group_topk": 512,
        "compressed_indexer_key_pooling": "gated",
        "compressed_indexer_skip_fine_select": True,
    },
    "longcat": {**without(PRESETS["longcat-2"], "num_hidden_layers"), "num_layers": 38},
    "dots3": {
        **without(V32, "rope_scaling"),
        "num_hidden_layers": 3,
        "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
        "sliding_window_size": 513,
        "swa_num_attention_heads": 64,
        "swa_kv_lora_rank": 1024,
        "swa_qk_nope_head_dim": 192,
    },
    "kimi": {
        "model_type": "kimi_k31",
        "text_config": {
            **without(V32, "rope_scaling", "index_n_heads", "index_head_dim", "index_topk"),
            "num_hidden_layers": 8,
            "num_attention_heads": 96,
            "linear_attn_config": {"full_attn_layers": [4, 8]},
            "dsa_config": {"index_num_heads": 32, "index_head_dim": 128, "index_topk": 2048, "dsa_layers": [4, 8]},
        },
    },
    "mistral": {
        **GLM,
        "num_hidden_layers": 4,
        "nope_layer_flags": [False, False, False, True],
        "kv_sharing_config": {"source_layers_str": "0,0,0,3"},
        "index_topk_pattern": "FSFF",
    },
}
