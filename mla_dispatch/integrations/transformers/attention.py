"""Subclasses of the stock attention modules, whose forward runs on mla-dispatch."""

import functools
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor

from mla_dispatch.errors import InputError
from mla_dispatch.integrations.transformers import passes
from mla_dispatch.integrations.transformers.compressed import CompressedLayer
from mla_dispatch.integrations.transformers.families import FAMILIES, V4, Family, parameters
from mla_dispatch.integrations.transformers.latent import LatentLayer
from mla_dispatch.integrations.transformers.replay import Replay
from mla_dispatch.integrations.transformers.step import Step


class _Patched:
    family: Family
    stock: type
    argument_names: tuple[str, ...]
    replay: Replay | None

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        if self.replay is not None:
            self.replay.forget()
        return super()._apply(*args, **kwargs)  # type: ignore[misc]

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        output, picks = _forward(self, dict(zip(self.argument_names, args, strict=False), **kwargs))
        return (output, None, picks) if self.family.passes_picks else (output, None)


@functools.cache
def _patched_class(family: Family) -> type:
    stock = family.stock("Attention")
    members = {"family": family, "stock": stock, "argument_names": parameters(stock), "__module__": __name__}
    return type(f"Patched{stock.__name__}", (_Patched, stock), members)


def __getattr__(name: str) -> type:
    """For pickle, which finds a class by its name."""
    for family in FAMILIES:
        if name == f"Patched{family.prefix}Attention":
            return _patched_class(family)
    raise AttributeError(name)


def install(module: Any, family: Family, cuda_graphs: bool) -> None:
    module.replay = Replay() if cuda_graphs else None
    _set_class(module, _patched_class(family))


def remove(module: Any) -> None:
    if isinstance(module, _Patched):
        _set_class(module, module.stock)
        del module.replay


def _set_class(module: Any, new: Any) -> None:
    # accelerate's device hooks keep the bound method that they wrap.
    for name in ("forward", "_old_forward"):
        if getattr(vars(module).get(name), "__func__", None) is type(module).forward:
            setattr(module, name, MethodType(new.forward, module))
    module.__class__ = new


class _NoGradient(torch.autograd.Function):
    """Fails in backward, where leaving attention out of the graph would give wrong gradients in silence."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, *inputs: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise InputError("a patched model has no backward pass; unpatch(model) for training or gradients")


@torch.compiler.disable
def _forward(module: Any, call: dict[str, Any]) -> tuple[Tensor, Any]:
    step = call.get("attention_mask")
    if isinstance(step, dict):  # DeepSeek-V4 hands down every mask
        step = next(iter(step.values()), None)
    if not isinstance(step, Step):
        raise InputError("a patched layer runs only inside its model; call model(...), or unpatch(model)")
    if not torch.is_grad_enabled():
        return _attend(module, step, call)
    with torch.no_grad():
        output, picks = _attend(module, step, call)
    return _NoGradient.apply(output, call["hidden_states"], *module.parameters()), picks


def _attend(module: Any, step: Step, call: dict[str, Any]) -> tuple[Tensor, Any]:
    kind, hidden = CompressedLayer if module.family == V4 else LatentLayer, call["hidden_states"]
    layer = kind(module, step, hidden, call.get("position_embeddings"))
    return passes.run(layer, hidden, module.replay, call.get("prev_topk_indices"))
