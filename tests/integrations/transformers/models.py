"""Small models whose latent, RoPE and indexer widths are the released ones."""

import copy
import inspect

import torch
import transformers

from mla_dispatch.integrations.transformers import patch

VOCABULARY = 96
# For `errors`: a few bf16 roundings of 2^-9 in each layer, and e4m3 latents that are off by up to 2^-4.
TOLERANCE = {"bf16": 0.01, "fp8": 0.1}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 40.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}  # no pick can flip
SHARING = {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}
SPARSE = "full_attention"  # Glm5Next turns it into the name that its release uses
FAMILIES = {
    "deepseek": ("deepseek_v32", {"num_hidden_layers": 2, "rope_parameters": YARN, "first_k_dense_replace": 8}),
    "glm": ("glm_moe_dsa", {**SHARING, "first_k_dense_replace": 8}),
    "hy4": ("hy_v4", {**SHARING, "mlp_layer_types": ["dense"] * 3, "hc_mult": 2, "bos_token_id": 1}),
    "glm-flash": (
        "glm5_next_text",
        {
            **SHARING,
            "indexer_types": ["full", "full", "shared"],
            "layer_types": ["linear_attention", SPARSE, SPARSE],
            "mlp_layer_types": ["dense"] * 3,
            "index_kpool": 4,
            "linear_num_heads": 2,
            "linear_head_dim": 16,
            "hc_mult": 2,
            "hc_sinkhorn_iters": 2,
        },
    ),
    "v4": (
        "deepseek_v4",
        {
            **EXPERTS,
            "num_hidden_layers": 3,
            "compress_ratios": [0, 4, 128],
            "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
            "sliding_window": 12,
            "index_topk": 8,
            "num_key_value_heads": 1,
            "num_hash_layers": 0,
            "o_groups": 2,
            "o_lora_rank": 32,
            "hc_mult": 2,
            "hc_sinkhorn_iters": 2,
        },
    ),
}
VISION = {"depth": 1, "hidden_size": 16, "num_heads": 1, "intermediate_size": 16, "out_hidden_size": 64}
# transformers 5.24 renamed it, and still takes the old name.
CACHE = "cache" if "cache" in inspect.signature(transformers.DeepseekV32Model.forward).parameters else "past_key_values"


def build(family, device, dtype=torch.float32, **overrides):
    """Weights keep activations near unit size, so attention is sharp and moves the logits."""
    model_type, particular = FAMILIES[family]
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "q_lora_rank": 64,
        "index_n_heads": 8,
        "index_topk": 32,
        "max_position_embeddings": 2560,
        "pad_token_id": 0,
        "eos_token_id": None,
    }
    if family == "v4":
        del sizes["intermediate_size"]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(sizes | particular | overrides))
    torch.manual_seed(0)
    if family == "glm-flash":
        vision = {**VISION, "projection_intermediate_size": 16}
        model = transformers.Glm5NextForConditionalGeneration(
            transformers.Glm5NextConfig(text_config=config, vision_config=vision)
        )
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith(("sinks", "position_bias", "_ape")):
            torch.nn.init.normal_(weight, mean=2.0)
        elif weight.dim() > 1:
            torch.nn.init.normal_(weight, std=1.0 if "embed" in name else weight.shape[-1] ** -0.5)
        else:
            torch.nn.init.normal_(weight, mean=float("bias" not in name), std=0.1)
    return model.to(device, dtype).eval()


def stock_and_patched(family, device, **options):
    stock = build(family, device)
    return stock, patch(copy.deepcopy(stock), "bf16", **options)


def prompts(sequences, length, device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, VOCABULARY, (sequences, length), generator=generator).to(device)


def left_padded(lengths, device):
    mask = (torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]).long().to(device)
    return {"input_ids": prompts(*mask.shape, device) * mask, "attention_mask": mask}


def errors(found, expected):
    """Each token's distance from its expected logits, relative to their size."""
    return (found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)


def continuation(model, cache, tokens, **options):
    return model(tokens, **{CACHE: cache}, **options).logits


def attention_layers(model):
    return [module for module in model.modules() if hasattr(module, "q_a_proj")]


def indexers(model):
    return [module for name, module in model.named_modules() if name.endswith("indexer")]


def decode(model, tokens, steps):
    """The logits of all tokens, of which the last `steps` come one at a time."""
    output = model(tokens[:, :-steps])
    rest = [continuation(model, output[CACHE], token) for token in tokens[:, -steps:].split(1, 1)]
    return torch.cat([output.logits, *rest], dim=1)
