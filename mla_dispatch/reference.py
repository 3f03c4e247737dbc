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
    if kv.shape[2] == 584:
        return _read_v4(kv, slots // kv.shape[1], slots % kv.shape[1])
    scales_end = latent_dim + latent_dim // 32
    scales = _read(rows[:, latent_dim:scales_end], torch.float32).repeat_interleave(128, 1)
    rope = _read(rows[:, scales_end : scales_end + 2 * rope_dim], torch.bfloat16)
    return torch.cat([_read(rows[:, :latent_dim], torch.float8_e4m3fn) * scales, rope], 1)


def _read_v4(kv: Tensor, pages: Tensor, rows: Tensor) -> Tensor:
    flat, places = kv.flatten(1), torch.arange(576, device=kv.device)
    data = flat[pages[:, None], 576 * rows[:, None] + places]
    exponents = flat[pages[:, None], 576 * kv.shape[1] + 8 * rows[:, None] + places[:448] // 64].double()
    latent = _read(data[:, :448], torch.float8_e4m3fn) * 2.0 ** (exponents - 127)
    return torch.cat([latent, _read(data[:, 448:], torch.bfloat16)], 1)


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


def of_blocks(scores: Tensor, blocks: Tensor, size: int) -> Tensor:
    """One token's visible `scores`, for each entry of each of `blocks`. Others are -inf."""
    entries = (blocks.long()[:, None] * size + torch.arange(size, device=blocks.device)).flatten()
    padded = torch.cat([scores, scores.new_full((1,), -torch.inf)])
    return padded[entries.where((entries >= 0) & (entries < len(scores)), -1)]


def slots_of(pages: Tensor, positions: Tensor, page_size: int) -> Tensor:
    return pages.long()[positions // page_size] * page_size + positions % page_size


def is_exact_top_k(scores: Tensor, pages: Tensor, page_size: int, slots: Tensor) -> bool:
    """Whether `slots` [topk] are distinct best positions of one token's visible `scores`, followed by -1."""
    return is_right_selection(scores, len(scores), pages, page_size, slots, len(slots))


def is_right_selection(
    scores: Tensor,
    tokens: int,
    pages: Tensor,
    page_size: int,
    slots: Tensor,
    picks: int,
    first: int = 0,
    last: int = 0,
    group: int = 1,
) -> bool:
    """As `is_exact_top_k`, where the `first` and `last` keys are among the `picks` whatever their scores.

    With `group` above 1 a key stands for that many of the `tokens`, and those after the last key are taken too.
    """
    keys, picks = len(scores), min(picks, len(scores))
    tail = tokens - keys * group if group > 1 else 0
    count = picks * group + tail
    every_slot = slots_of(pages, torch.arange(keys * group + tail, device=scores.device), page_size)
    taken = torch.isin(every_slot, slots[:count].long())
    picked = taken[: keys * group].reshape(keys, group).all(1)
    if int(picked.sum()) != picks or int(taken[keys * group :].sum()) != tail or bool((slots[count:] != -1).any()):
        return False
    numbers = torch.arange(keys, device=scores.device)
    free = (numbers >= first) & (numbers < keys - last)
    chosen = scores[picked & free].sort(descending=True).values
    best = scores[free].sort(descending=True).values[: len(chosen)]
    return bool(picked[~free].all()) and torch.allclose(chosen, best, rtol=0, atol=0, equal_nan=True)


def attend(
    kv: Tensor,
    q: Tensor,
    slots: Tensor,
    softmax_scale: float,
    latent_dim: int = 512,
    *,
    value_dim: int | None = None,
    sink: Tensor | None = None,
    window: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The output [T, heads, value_dim] and the keys' LSE [T, heads]. Slots outside their cache are left out."""
    value_dim = value_dim or latent_dim
    out = q.new_zeros((*q.shape[:2], value_dim), dtype=torch.float64)
    lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float64)
    for token in range(len(q)):
        parts = []
        for pool, lists in [(kv, slots), *([window] if window else [])]:
            valid = lists[token][(lists[token] >= 0) & (lists[token] < pool.shape[0] * pool.shape[1])]
            if len(valid):
                parts.append(read_kv(pool, valid, latent_dim, q.shape[2] - latent_dim))
        if parts:
            keys = torch.cat(parts)
            logits = softmax_scale * q[token].double() @ keys.T
            with_sink = logits if sink is None else torch.cat([logits, sink.double()[:, None]], 1)
            out[token], lse[token] = with_sink.softmax(-1)[:, : len(keys)] @ keys[:, :value_dim], logits.logsumexp(-1)
    return out, lse


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The norm of the difference over the norm of `expected`. NaN anywhere gives infinity."""
    difference = float((actual.double() - expected).norm())
    return float("inf") if difference != difference else difference / max(float(expected.norm()), 1e-300)
