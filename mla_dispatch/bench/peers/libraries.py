"""Which peers are installed."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from torch import Tensor

from mla_dispatch.probing.environment import Environment
from mla_dispatch.probing.installed import locate

HOPPER = 90
FLASHMLA_SMS = (90, 100, 103)

BareKernel = Callable[[int, Any], Tensor]  # (input set, what the op before it gave) -> its result


@dataclass(frozen=True)
class Part:
    """One vendor's kernel for one op."""

    name: str
    prepare: Callable[[], BareKernel]
    unpad: Callable[[Tensor], Tensor] = lambda result: result


class Libraries:
    def __init__(self, environment: Environment, disabled: Collection[str]) -> None:
        self.sm = environment.gpu.sm if environment.gpu else None
        self._modules = {
            library.backend: library.module
            for library in reversed(environment.libraries)
            if library.status in ("ok", "unsupported") and library.backend not in disabled
        }
        if self.sm not in FLASHMLA_SMS:
            self._modules.pop("flashmla", None)
        self._modules |= {"sglang": "sglang.kernels.ops.attention", "vllm": "vllm"}

    def has(self, backend: str, submodule: str = "") -> bool:
        """Imports nothing."""
        if self.sm is None or backend not in self._modules:
            return False
        return not submodule or locate(self._modules[backend] + submodule) is not None

    def load(self, backend: str, submodule: str = "") -> Any:
        return import_module(self._modules[backend] + submodule)
