"""What every backend's kernels look like.

A backend module has one function per kernel name. It takes a `Binding` and returns the callable below.
The plan has checked the arguments, there is at least one token, and the device is current. Queries,
weights, slots and `out` are contiguous and 16-byte aligned. Block tables, lengths, scores and the
inputs of `write` have any strides, except that the last is 1 for scores and the inputs of `write`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from torch import Tensor, device

from mla_dispatch.backends.workspace import Workspace
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.probing.environment import Gpu, Library
from mla_dispatch.problem import Problem

# (kv, index, latent, rope, index_key, slots). Either cache is None together with its inputs;
# rope is also None in a model without one. Slots are int32 or int64.
Write = Callable[[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor], None]
# (index, index_q, fp32 weights, batch, out) -> fp32 [T, table width x page_size], in `out` or in a tensor of
# the kernel's own. `out` may have any row stride that is a multiple of 4.
Scores = Callable[[Tensor, Tensor, Tensor, Batch, Tensor | None], Tensor]
# (scores, batch, out). A row ends at its visible length, the scores' width or the table's, whichever is least.
TopK = Callable[[Tensor, Batch, Tensor], None]
# (kv, q, slots, out, want_lse) -> (output, lse or None), the output in `out` or in a tensor of the kernel's own.
Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None, bool], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class Binding:
    problem: Problem
    device: device
    gpu: Gpu | None
    library: Library | None  # the copy that the decision picked
    workspace: Workspace
    use_triton: bool  # whether an adapter may use our Triton kernels for its glue


def bind(kernel: str, binding: Binding) -> Callable[..., Any]:
    backend, _, function = kernel.partition(".")
    return getattr(import_module(f"mla_dispatch.backends.{backend}_ops"), function)(binding)
