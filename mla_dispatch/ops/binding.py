"""What a kernel is made from, and what it may assume.

A kernel is bound once, to a `Binding`, and then called with its op's arguments object. By then the arguments have been
checked, there is at least one token, and the device is current. Tensors are dense (contiguous and 16-byte aligned)
unless the arguments object says otherwise. Block tables and lengths have any strides.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import device

from mla_dispatch.ops.workspace import Workspace
from mla_dispatch.probing.environment import Gpu, Library
from mla_dispatch.problem import Problem

Kernel = Callable[[Any], Any]


@dataclass(frozen=True)
class Binding:
    problem: Problem
    device: device
    gpu: Gpu | None
    library: Library | None  # the copy that the decision picked
    workspace: Workspace
    use_triton: bool  # whether our Triton kernels may serve as glue
