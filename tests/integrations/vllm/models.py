"""Tiny configs of each family, and how vLLM builds one attention layer of it."""

import itertools
import sys
from importlib import import_module
from unittest import mock

CUDA_MODULES = {
    "Glm5NextForCausalLM": "vllm.models.glm5next",
    "DeepseekV4ForCausalLM": "vllm.models.deepseek_v4.nvidia.model",
    "DeepseekV41ForCausalLM": "vllm.models.deepseek_v41",
}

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
    "index_n_heads": 8,  # enough that scores do not tie at zero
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
FLASH = V32 | {
    "architectures": ["Glm5NextForCausalLM"],
    "model_type": "glm5_next_text",
    "layer_types": ["indexed_attention", "linear_attention"],
    "qk_rope_head_dim": 0,
    "index_kpool": 4,
    "indexer_rope_interleave": True,
    "linear_num_heads": 6,  # a state for which vLLM grows its blocks to several of our pages
    "pad_token_id": 0,
}
V4 = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "compress_ratios": [0, 4, 128],
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "head_dim": 512,
    "o_groups": 1,
    "o_lora_rank": 16,
    "sliding_window": 48,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
} | {name: V32[name] for name in V32 if name.startswith(("index", "max", "dtype", "vocab", "hidden", "q_", "qk_rope"))}
V41 = {
    "architectures": ["DeepseekV41ForCausalLM"],
    "model_type": "deepseek_v41",
    "text_config": {name: value for name, value in V4.items() if name != "architectures"}
    | {
        "model_type": "deepseek_v41_text",
        "num_hidden_layers": 5,
        "compress_ratios": [0, 2, 2, 1, 1],
        "kv_source_layer_ids": [1, 3],
        "index_source_layer_ids": [1, 3, 4],
        "candidate_source_layer_id": 3,
        "candidate_topk_blocks": 8,
        "candidate_block_size": 8,
        "rope_parameters": V32["rope_parameters"],
    },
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


def flash(config, *arguments):
    _load(config)
    from vllm.models.glm5next.common.attention import Glm5NextMLAAttention

    return _from_widths(Glm5NextMLAAttention, config, *arguments, skip_rope=True, shardq_eligible=True)


def compressed(config, prefix, selected, **options):
    """V4's or V4.1's, as the model chooses it."""
    _load(config)
    model = import_module(f"vllm.models.{config.model_config.hf_config.model_type}.nvidia.model")
    return model._select_dsv4_attn_cls(config)(config, prefix=prefix, topk_indices_buffer=selected, **options)


def register(model):
    """Gives vLLM the CUDA class itself, which it would otherwise inspect in a process that lacks our stand-ins."""
    from vllm import ModelRegistry

    # GLM-5.3-Flash imports these for its images. They need torchvision, which has no build for every CPU torch.
    for family, kind in itertools.product(("glm4v", "qwen2_vl"), ("image", "video")):
        sys.modules[f"transformers.models.{family}.{kind}_processing_{family}"] = mock.MagicMock()
    (architecture,) = model["architectures"]
    if architecture in CUDA_MODULES:
        ModelRegistry.register_model(architecture, getattr(import_module(CUDA_MODULES[architecture]), architecture))


def _load(config):
    from vllm.model_executor.model_loader.utils import get_model_architecture

    get_model_architecture(config.model_config)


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
