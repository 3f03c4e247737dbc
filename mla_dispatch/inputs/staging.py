"""Takes block tables, lengths and slots from the host to the device, without a sync."""

from collections.abc import Sequence

import numpy as np
import torch

from mla_dispatch.errors import CaptureError, InputError
from mla_dispatch.inputs.arguments import expect_out
from mla_dispatch.streams import is_capturing

HostInts = Sequence[int] | Sequence[Sequence[int]] | np.ndarray | torch.Tensor

INT32_RANGE = np.iinfo(np.int32)


def upload(values: HostInts, device: torch.device, out: torch.Tensor | None = None) -> torch.Tensor:
    """`values` as int32 on `device`. The caller may change them as soon as this returns."""
    array = _as_array(values)
    if out is not None:
        expect_out("out", out, array.shape, (torch.int32,), device)
    if is_capturing(device):
        raise CaptureError("a graph cannot replay an upload; call upload and Batch.ragged before capture")
    return send(array, torch.int32, device, out)


def send(array: np.ndarray, dtype: torch.dtype, device: torch.device, out: torch.Tensor | None = None) -> torch.Tensor:
    """As `upload`, for values of our own, which need no checks."""
    staged = _host_buffer(array.shape, dtype, pinned=device.type == "cuda")
    staged.numpy()[...] = array
    if out is None:
        with torch.inference_mode(False):  # so that torch counts its edits, which per_step relies on
            out = torch.empty(array.shape, dtype=dtype, device=device)
    return out.copy_(staged, non_blocking=True)


def _host_buffer(shape: tuple[int, ...], dtype: torch.dtype, pinned: bool) -> torch.Tensor:
    # torch's pinned allocator hands a block out again only after the copies from it have finished.
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pinned)


def _as_array(values: HostInts) -> np.ndarray:
    expected = "values must be ints on the host: a list, a list of lists, a numpy array or a CPU tensor"
    if isinstance(values, torch.Tensor) and values.device.type != "cpu":
        raise InputError(f"{expected}, got a tensor on {values.device}")
    try:
        array = np.asarray(_padded(values) if isinstance(values, list | tuple) else values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{expected}: {error}") from None
    if array.ndim not in (1, 2) or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"{expected}, got {array.dtype} of shape {list(array.shape)}")
    if array.size and array.dtype != np.int32 and (array.min() < INT32_RANGE.min or array.max() > INT32_RANGE.max):
        raise InputError(f"values must fit in int32, got {array.min()} to {array.max()}")
    return array


def _padded(rows: Sequence) -> Sequence:
    """Rows of unequal length, filled up with page 0."""
    if not rows or not isinstance(rows[0], list | tuple | range | np.ndarray):
        return rows
    width = max(map(len, rows))
    return [[*row, *[0] * (width - len(row))] for row in rows]
