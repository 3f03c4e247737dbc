"""Converts other caches to fp8_ds_mla."""

import numbers

import torch

from mla_dispatch.errors import InputError
from mla_dispatch.formats.base import PADDED_ROPE_DIM
from mla_dispatch.formats.fp8_ds_mla import LATENT_TILE, Fp8DsMla
from mla_dispatch.inputs.arguments import expect, expect_out

CONVERT_ROWS = 1 << 15  # bounds the fp32 temporaries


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
    expect_out("out", out, shape, (torch.uint8,), kv.device)
    step = max(1, CONVERT_ROWS // max(1, kv.shape[1:-1].numel()))
    for first in range(0, len(kv), step):
        source, target = kv[first : first + step], out[first : first + step]
        if source.dtype == torch.uint8:
            source = source.view(torch.float8_e4m3fn)
        values = source.float().flatten(0, -2)
        if scale is not None:
            values *= float(scale)
        target.copy_(layout.encode(values[:, :kv_lora_rank], values[:, kv_lora_rank:])[0].view(target.shape))
    return out


def _source_layout(kv: torch.Tensor, scale: float | torch.Tensor | None, kv_lora_rank: int) -> Fp8DsMla:
    if not isinstance(kv, torch.Tensor) or kv.dtype not in (torch.bfloat16, torch.float8_e4m3fn, torch.uint8):
        raise InputError(f"kv must be a bfloat16 or float8_e4m3fn tensor, got {getattr(kv, 'dtype', type(kv))}")
    expect("kv", kv, kv.shape, (kv.dtype,), kv.device)
    if not isinstance(kv_lora_rank, numbers.Integral) or kv_lora_rank < 1 or kv_lora_rank % LATENT_TILE:
        raise InputError(f"kv_lora_rank must be a multiple of {LATENT_TILE}, got {kv_lora_rank!r}")
    widths = (kv_lora_rank + PADDED_ROPE_DIM, kv_lora_rank)
    if kv.dim() < 2 or kv.shape[-1] not in widths:
        raise InputError(f"kv must have rows of {widths[0]} or {widths[1]} values, got shape {list(kv.shape)}")
    if kv.dtype != torch.bfloat16 and scale is None:
        raise InputError("a per-tensor fp8 cache needs its scale (value = fp8 x scale); pass scale=1.0 for none")
    single = scale.numel() == 1 if isinstance(scale, torch.Tensor) else isinstance(scale, numbers.Real)
    if scale is not None and not (single and 0 < float(scale) < float("inf")):
        raise InputError(f"scale must be one positive number, got {scale!r}")
    return Fp8DsMla(kv_lora_rank, kv.shape[-1] - kv_lora_rank)
