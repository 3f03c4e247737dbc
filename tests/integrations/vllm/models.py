"""Tiny configs of each family, and how vLLM builds one attention layer of it."""

V32 = {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "dtype": "bfloat16",
    "vocab_size": 128,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 64,
    "v_head_dim": 32,
    "index_n_heads": 16,  # enough that scores do not tie at zero
    "index_head_dim": 128,
    "index_topk": 32,
    "max_position_embeddings": 1024,
    "num_nextn_predict_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000},
}
GLM = V32 | {"architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa", "index_topk_pattern": "FS"}
HY4 = V32 | {
    "architectures": ["HYV4ForCausalLM"],
    "model_type": "hy_v4",
    "layer_types": ["deepseek_sparse_attention"] * 2,
    "indexer_types": ["full", "shared"],
    "gated_mla": False,
    "learnable_sink": True,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
}
WIDTHS = ("hidden_size", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "q_lora_rank", "kv_lora_rank")


def fused(config, prefix, selected):
    """What vLLM runs V3.2 and GLM-5 with on CUDA."""
    from vllm.models.deepseek_v32.attention import DeepseekV32Attention

    return DeepseekV32Attention(config, config.model_config.hf_config, prefix, selected)


def generic(*arguments):
    """Its other layer for them, which calls the indexer op."""
    from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLAAttention

    return _from_widths(DeepseekV2MLAAttention, *arguments)


def hy4(*arguments):
    from vllm.models.hy_v4.nvidia.attention import HYV4MLAAttention

    return _from_widths(HYV4MLAAttention, *arguments)


def _from_widths(layer, config, prefix, selected, **options):
    model = config.model_config.hf_text_config
    return layer(
        config,
        model,
        num_heads=model.num_attention_heads,
        max_position_embeddings=model.max_position_embeddings,
        cache_config=config.cache_config,
        prefix=prefix,
        topk_indices_buffer=selected,
        **{name: getattr(model, name) for name in WIDTHS} | options,
    )
