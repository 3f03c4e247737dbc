"""What a layer computes from its weights, before and after the four ops."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mla_dispatch.integrations.transformers.rotation import Rotations


class Projected(NamedTuple):
    """As a plan takes them. A layer without an indexer has None for the last three."""

    q: Tensor
    latent: Tensor
    rope: Tensor
    index_q: Any = None
    index_key: Any = None
    index_weights: Any = None


def project(module: Any, hidden: Tensor, turns: Rotations, keys: Tensor) -> Projected:
    """`hidden` is [T, hidden_size], and `keys` is the key half of kv_b_proj."""
    tokens = hidden.shape[0]
    heads, key_dim, rank = keys.shape
    rope_dim = module.qk_rope_head_dim

    query_latent = _normalize(module.q_a_layernorm, module.q_a_proj(hidden))
    q_pass, q_turned = module.q_b_proj(query_latent).view(tokens, heads, -1).split_with_sizes((key_dim, rope_dim), 2)
    q = keys.new_empty((tokens, heads, rank + rope_dim))
    q_latent, q_rope = q.split_with_sizes((rank, rope_dim), 2)
    torch.bmm(q_pass.transpose(0, 1), keys, out=q_latent.transpose(0, 1))
    torch.bmm(q_turned, turns.main, out=q_rope)

    latent, rope = module.kv_a_proj_with_mqa(hidden).split_with_sizes((rank, rope_dim), 1)
    main = q.bfloat16(), _normalize(module.kv_a_layernorm, latent).bfloat16(), _turn_key(rope, turns.main)
    indexer = module.indexer
    if indexer is None:
        return Projected(*main)

    index_q = torch.bmm(indexer.wq_b(query_latent).view(tokens, indexer.n_heads, -1), turns.index)
    index_key = _turn_key(indexer.k_norm(indexer.wk(hidden)), turns.index)
    # Stock also scales the scores by positive constants, which change no ranking.
    weights_proj = indexer.weights_proj
    weights = weights_proj(hidden.to(weights_proj.weight.dtype)).float()
    return Projected(*main, index_q.bfloat16(), index_key, weights)


def project_out(module: Any, attended: Tensor, values: Tensor) -> Tensor:
    """From [T, heads, rank], through the value half of kv_b_proj, to [T, hidden_size]."""
    tokens, heads, _ = attended.shape
    mixed = values.new_empty((tokens, heads, values.shape[2]))
    torch.bmm(attended.to(values.dtype).transpose(0, 1), values, out=mixed.transpose(0, 1))
    return module.o_proj(mixed.view(tokens, -1))


def _turn_key(key: Tensor, turn: Tensor) -> Tensor:
    return torch.bmm(key.unsqueeze(1), turn).squeeze(1).bfloat16()


def _normalize(norm: Any, values: Tensor) -> Tensor:
    """One launch where the stock module takes eight, unless its weight is offloaded or of another type."""
    weight = norm.weight
    if weight.dtype != values.dtype or weight.device != values.device:
        return norm(values)
    return torch.rms_norm(values, weight.shape, weight, norm.variance_epsilon)
