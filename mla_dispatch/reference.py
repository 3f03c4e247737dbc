"""The four ops in float64, straight from their definitions. It shares no code with any backend."""

import torch
from torch import Tensor

E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


def _read(raw: Tensor, dtype: torch.dtype) -> Tensor:
    return raw.flatten().clone().view(dtype).double().reshape(*raw.shape[:-1], raw.shape[-1] // dtype.itemsize)


def read_kv(kv: Tensor, slots: Tensor, latent_dim: int = 512, rope_dim: int = 64) -> Tensor:
    """The rows at valid `slots` [n], dequantized: [n, latent_dim + rope_dim]."""
    slots = slots.long()
    rows = kv[slots // kv.shape[1], slots % kv.shape[1]]
    if kv.dtype == torch.bfloat16:
        return rows[:, : latent_dim + rope_dim].double()
    scales_end = latent_dim + latent_dim // 32
    scales = _read(rows[:, latent_dim:scales_end], torch.float32).repeat_interleave(128, 1)
    rope = _read(rows[:, scales_end : scales_end + 2 * rope_dim], torch.bfloat16)
    return torch.cat([_read(rows[:, :latent_dim], torch.float8_e4m3fn) * scales, rope], 1)


def read_index(index: Tensor, pages: Tensor, dim: int = 128) -> Tensor:
    """Every key of `pages` [n], dequantized, from an FP8 or FP4 indexer cache: [n * page_size, dim]."""
    page_size, row_bytes = index.shape[1:]
    flat = index[pages.long()].flatten(1)
    if row_bytes == dim + 4:
        keys = _read(flat[:, : page_size * dim], torch.float8_e4m3fn).reshape(-1, dim)
        return keys * _read(flat[:, page_size * dim :], torch.float32).reshape(-1, 1)
    packed = flat[:, : page_size * dim // 2].long()
    codes = torch.stack([packed & 15, packed >> 4], -1).reshape(-1, dim)
    exponents = flat[:, page_size * dim // 2 :].double().reshape(-1, dim // 32).repeat_interleave(32, 1)
    return torch.tensor(E2M1_VALUES, dtype=torch.float64, device=index.device)[codes] * 2.0 ** (exponents - 127)


def round_index_query(q: Tensor) -> Tensor:
    """What the FP8 indexer sees of a query: e4m3 under a power-of-two scale per token and head."""
    if q.dtype == torch.float8_e4m3fn:
        return q.double()
    values = q.double()
    mantissa, exponent = torch.frexp(values.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448)
    scale = 2.0 ** (exponent.double() - (mantissa == 0.5).double())
    return (values / scale).float().to(torch.float8_e4m3fn).double() * scale


def visible_lengths(seq_lens: list[int], query_lens: list[int]) -> list[tuple[int, int]]:
    """(request, positions seen) for each token."""
    return [
        (request, max(0, length - count + j + 1))
        for request, (length, count) in enumerate(zip(seq_lens, query_lens, strict=True))
        for j in range(count)
    ]


def score_row(index: Tensor, pages: Tensor, visible: int, q: Tensor, weights: Tensor) -> Tensor:
    """One token's scores [visible], from its row of the block table, `q` [heads, dim] and `weights` [heads]."""
    keys = read_index(index, pages[: -(-visible // index.shape[1])], q.shape[-1])[:visible]
    return weights.double() @ (round_index_query(q) @ keys.T).clamp(min=0)


def slots_of(pages: Tensor, positions: Tensor, page_size: int) -> Tensor:
    return pages.long()[positions // page_size] * page_size + positions % page_size


def is_exact_top_k(scores: Tensor, pages: Tensor, page_size: int, slots: Tensor) -> bool:
    """Whether `slots` [topk] are distinct best positions of one token's visible `scores`, followed by -1."""
    count = min(len(slots), len(scores))
    candidates = slots_of(pages, torch.arange(len(scores), device=scores.device), page_size)
    chosen = scores[torch.isin(candidates, slots[:count].long())]
    if len(chosen) != count or bool((slots[count:] != -1).any()):
        return False
    best = scores.sort(descending=True).values[:count]
    return torch.allclose(chosen.sort(descending=True).values, best, rtol=0, atol=0, equal_nan=True)


def attend(kv: Tensor, q: Tensor, slots: Tensor, softmax_scale: float, latent_dim: int = 512) -> tuple[Tensor, Tensor]:
    """The output [T, heads, latent_dim] and its LSE [T, heads]. Slots outside the cache are left out."""
    out = q.new_zeros((*q.shape[:2], latent_dim), dtype=torch.float64)
    lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float64)
    for token, row in enumerate(slots):
        valid = row[(row >= 0) & (row < kv.shape[0] * kv.shape[1])]
        if len(valid):
            keys = read_kv(kv, valid, latent_dim, q.shape[2] - latent_dim)
            logits = softmax_scale * q[token].double() @ keys.T
            out[token], lse[token] = logits.softmax(-1) @ keys[:, :latent_dim], logits.logsumexp(-1)
    return out, lse


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The norm of the difference over the norm of `expected`. NaN anywhere gives infinity."""
    difference = float((actual.double() - expected).norm())
    return float("inf") if difference != difference else difference / max(float(expected.norm()), 1e-300)
