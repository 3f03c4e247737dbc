"""Values to cache bytes and back, in torch."""

import numbers

import torch

from mla_dispatch import formats
from mla_dispatch.errors import InputError
from mla_dispatch.formats import IndexLayout, KVLayout

CONVERT_ROWS = 1 << 15  # bounds the converter's fp32 temporaries


def _ceil_exponent(values: torch.Tensor) -> torch.Tensor:
    """The biased fp32 exponent of the least power of two that is at least each value."""
    return ((values.view(torch.int32) + 0x7FFFFF) >> 23).clamp(1, 253)


def _pow2(exponent: torch.Tensor) -> torch.Tensor:
    return (exponent << 23).view(torch.float32)


def _scale_exponent(amax: torch.Tensor, largest: float, min_scale: float = 0.0) -> torch.Tensor:
    # Dividing by a tensor rounds correctly. A scalar becomes a reciprocal on CUDA, and can miss a power of two.
    return _ceil_exponent((amax / torch.full_like(amax, largest)).clamp(min=min_scale))


def _to_e4m3(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-formats.E4M3_MAX, formats.E4M3_MAX).to(torch.float8_e4m3fn)


def _bytes(values: torch.Tensor) -> torch.Tensor:
    return values.flatten(1).contiguous().view(torch.uint8)


def quantize_index(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[..., dim] -> e4m3 [..., dim] and power-of-two fp32 scales [...], for indexer keys and queries."""
    values = values.float()
    amax = values.abs().amax(-1).clamp(min=formats.INDEX_MIN_AMAX)
    scales = _pow2(_scale_exponent(amax, formats.E4M3_MAX))
    return _to_e4m3(values / scales[..., None]), scales


def quantize_index_fp4(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[..., dim] -> packed e2m1 [..., dim / 2], low nibble first, and ue8m0 scales [..., dim / 32], as uint8."""
    groups = values.float().unflatten(-1, (-1, formats.FP4_GROUP))
    exponents = _scale_exponent(groups.abs().amax(-1).clamp(min=formats.INDEX_MIN_AMAX), formats.E2M1_MAX)
    size = (groups.abs() / _pow2(exponents)[..., None]).clamp(max=formats.E2M1_MAX)
    # e2m1 steps by 0.5 up to 2, by 1 up to 4, then by 2. Rounding to even also makes the code even.
    codes = torch.where(size < 2, (2 * size).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    nibbles = (codes + 8 * ((groups < 0) & (codes > 0))).to(torch.uint8).flatten(-2)
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4), exponents.to(torch.uint8)


def encode_index(layout: IndexLayout, keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[T, dim] -> each key's bytes, and its scale's."""
    if layout.format == formats.INDEX_FP4:
        return quantize_index_fp4(keys)
    values, scales = quantize_index(keys)
    return _bytes(values), _bytes(scales[:, None])


def split_index_pages(layout: IndexLayout, pages: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """uint8 [..., page_size, row] -> views of the key bytes and the scale bytes, each [..., page_size, n]."""
    flat = pages.flatten(-2)
    return (
        flat[..., : layout.scale_offset].unflatten(-1, (layout.page_size, layout.key_bytes)),
        flat[..., layout.scale_offset :].unflatten(-1, (layout.page_size, layout.scale_bytes)),
    )


def encode_kv(layout: KVLayout, latent: torch.Tensor, rope: torch.Tensor) -> torch.Tensor:
    """[T, latent_dim] and [T, n] -> rows in the cache's dtype."""
    rope = rope.to(torch.bfloat16)
    if not layout.quantized:
        return torch.cat([latent, rope], 1)
    tiles = latent.float().unflatten(1, (layout.tiles, formats.LATENT_TILE))
    scales = _pow2(_scale_exponent(tiles.abs().amax(-1), formats.E4M3_MAX, formats.LATENT_MIN_SCALE))
    parts = [_to_e4m3(tiles / scales[..., None]), scales, rope]
    return torch.cat([_bytes(part) for part in parts if part.shape[-1]], 1)


def decode_kv(layout: KVLayout, rows: torch.Tensor) -> torch.Tensor:
    """Cache rows [..., row] -> fp32 [..., latent_dim + rope_dim]."""
    if not layout.quantized:
        return rows[..., : layout.latent_dim + layout.rope_dim].float()
    tiles = rows[..., : layout.latent_dim].view(torch.float8_e4m3fn).float().unflatten(-1, (layout.tiles, -1))
    scales = rows[..., layout.scale_offset : layout.rope_offset].view(torch.float32)
    latent = tiles.mul_(scales[..., None]).flatten(-2)
    if not layout.rope_dim:
        return latent
    return torch.cat([latent, rows[..., layout.rope_offset : layout.row_bytes].view(torch.bfloat16)], -1)


@torch.no_grad()
def to_fp8_ds_mla(
    kv: torch.Tensor,
    scale: float | torch.Tensor | None = None,
    *,
    kv_lora_rank: int = 512,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Converts a bf16 cache, or a per-tensor e4m3 one whose values are `kv * scale`, to fp8_ds_mla.

    `kv` is [..., kv_lora_rank + rope_dim]. The result has power-of-two scales, so wrap it with `scales="pow2"`.
    """
    layout = _source_layout(kv, scale, kv_lora_rank)
    shape = (*kv.shape[:-1], layout.row_bytes)
    if out is None:
        out = torch.empty(shape, dtype=torch.uint8, device=kv.device)
    elif not isinstance(out, torch.Tensor):
        raise InputError(f"out must be a tensor, got {type(out).__name__}")
    elif (out.shape, out.dtype, out.device) != (shape, torch.uint8, kv.device):
        raise InputError(f"out must be uint8 {list(shape)} on {kv.device}, got {out.dtype} {list(out.shape)}")
    step = max(1, CONVERT_ROWS // max(1, kv.shape[1:-1].numel()))
    for first in range(0, len(kv), step):
        source, target = kv[first : first + step], out[first : first + step]
        if source.dtype == torch.uint8:
            source = source.view(torch.float8_e4m3fn)
        values = source.float().flatten(0, -2)
        if scale is not None:
            values *= float(scale)
        target.copy_(encode_kv(layout, values[:, :kv_lora_rank], values[:, kv_lora_rank:]).view(target.shape))
    return out


def _source_layout(kv: torch.Tensor, scale: float | torch.Tensor | None, kv_lora_rank: int) -> KVLayout:
    if not isinstance(kv, torch.Tensor) or kv.dtype not in (torch.bfloat16, torch.float8_e4m3fn, torch.uint8):
        raise InputError(f"kv must be a bfloat16 or float8_e4m3fn tensor, got {getattr(kv, 'dtype', type(kv))}")
    if kv_lora_rank < 1 or kv_lora_rank % formats.LATENT_TILE:
        raise InputError(f"kv_lora_rank must be a multiple of {formats.LATENT_TILE}, got {kv_lora_rank}")
    widths = (kv_lora_rank + formats.PADDED_ROPE_DIM, kv_lora_rank)
    if kv.dim() < 2 or kv.shape[-1] not in widths:
        raise InputError(f"kv must have rows of {widths[0]} or {widths[1]} values, got shape {list(kv.shape)}")
    if kv.dtype != torch.bfloat16 and scale is None:
        raise InputError("a per-tensor fp8 cache needs its scale (value = fp8 x scale); pass scale=1.0 for none")
    single = scale.numel() == 1 if isinstance(scale, torch.Tensor) else isinstance(scale, numbers.Real)
    if scale is not None and not (single and 0 < float(scale) < float("inf")):
        raise InputError(f"scale must be one positive number, got {scale!r}")
    return KVLayout(formats.FP8_DS_MLA, kv_lora_rank, kv.shape[-1] - kv_lora_rank)
