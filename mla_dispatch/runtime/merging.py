"""`merge_attention`, which needs no plan."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from mla_dispatch.errors import InputError
from mla_dispatch.inputs.arguments import expect
from mla_dispatch.matrix.names import VENDORS
from mla_dispatch.matrix.options import Options
from mla_dispatch.ops.glue import Glue
from mla_dispatch.ops.tensors import FP32, dense
from mla_dispatch.probing.machine import probe_without
from mla_dispatch.runtime.executor import GLUE_BACKEND, glue_for

OUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@torch.no_grad()
def merge_attention(
    outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor, *, sink: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Attention over all the parts' keys, and its LSE, from parts [T, heads, n] that were made without a sink."""
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    if len(outs) != len(lses):
        raise InputError(f"outs and lses must have a part for each other, got {len(outs)} and {len(lses)}")
    first = outs[0]
    if not isinstance(first, Tensor) or first.dim() != 3 or first.dtype not in OUT_DTYPES:
        found = f"{list(first.shape)} {first.dtype}" if isinstance(first, Tensor) else type(first).__name__
        raise InputError(f"outs[0] must be a bfloat16, float16 or float32 tensor [tokens, heads, n], got {found}")
    shape, device = tuple(first.shape), first.device
    for number, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        expect(f"outs[{number}]", out, shape, (first.dtype,), device)
        expect(f"lses[{number}]", lse, shape[:2], FP32, device)
    if sink is not None:
        expect("sink", sink, shape[1:2], FP32, device)
    if torch.compiler.is_dynamo_compiling() or not first.is_cuda or not first.numel():
        return Glue().merge(outs, lses, sink)
    glue = _glue_on(device, GLUE_BACKEND in Options.from_arguments().disabled)
    with torch.cuda.device(device):
        return glue.merge([*map(dense, outs)], [*map(dense, lses)], None if sink is None else dense(sink))


def _parts(name: str, parts: Sequence[Tensor] | Tensor) -> Sequence[Tensor]:
    if isinstance(parts, Tensor) and parts.dim():
        parts = parts.unbind()
    if not isinstance(parts, list | tuple) or not parts:
        raise InputError(f"{name} must be a list of one or more tensors, got {parts!r:.80}")
    return parts


@functools.cache
def _glue_on(device: torch.device, disabled: bool) -> Glue:
    if disabled:
        return Glue()
    copies = probe_without(device, frozenset({*VENDORS, "cuda"})).copies(GLUE_BACKEND)
    return glue_for(device, any(copy.status == "ok" for copy in copies))
