"""Small models whose latent, RoPE and indexer widths are the released ones."""

import torch
import transformers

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
FAMILIES = {
    "deepseek": (transformers.DeepseekV32Config, {"num_hidden_layers": 2, "rope_parameters": YARN}),
    "glm": (transformers.GlmMoeDsaConfig, {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}),
}


def build(family, device, dtype=torch.float32, **overrides):
    """Weights keep activations near unit size, so attention is sharp and moves the logits."""
    config_class, particular = FAMILIES[family]
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 64,
        "first_k_dense_replace": 8,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "q_lora_rank": 64,
        "index_n_heads": 8,
        "index_topk": 32,
        "max_position_embeddings": 2560,
        "pad_token_id": 0,
        "eos_token_id": None,
    }
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config_class(**sizes | particular | overrides))
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            torch.nn.init.normal_(weight, std=1.0 if "embed" in name else weight.shape[-1] ** -0.5)
        else:
            torch.nn.init.normal_(weight, mean=float("bias" not in name), std=0.1)
    return model.to(device, dtype).eval()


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
    return model(tokens, past_key_values=cache, **options).logits
