"""Moves a model onto mla-dispatch, and back. Imports transformers only when it is called."""

from typing import Any, TypeVar

import torch
from torch import nn

from mla_dispatch.errors import ConfigError
from mla_dispatch.integrations.transformers.families import OLDEST, Family, family_of, require_known_release
from mla_dispatch.integrations.transformers.plans import Plans

Model = TypeVar("Model", bound=nn.Module)

HOOKS = "_mla_dispatch_hooks"


def patch(
    model: Model,
    kv_cache_dtype: str | torch.dtype = "auto",
    *,
    max_tokens: int = 2048,
    max_context: int | None = None,
    cuda_graphs: bool = True,
    **options: Any,
) -> Model:
    """Changes `model` in place and returns it. Its weights and config stay as they are.

    Prompts pass through attention `max_tokens` at a time. With `cuda_graphs`, decode steps replay each layer's
    projections from a graph. `options` go to `mla_dispatch.plan`.
    """
    decoder, family = _decoder_of(model)
    require_known_release(family, _transformers().__version__)
    from mla_dispatch.integrations.transformers import attention, hooks, survey

    layers = survey.survey(decoder, family)
    for number, layer in layers.items():
        if survey.rewired(layer.module):  # it would go on calling the stock forward
            raise ConfigError(f"layer {number}'s attention has a forward of its own; remove it, or use a forward hook")
    if max_context is None:
        max_context = decoder.config.max_position_embeddings
    plans = Plans(max_context, {**options, "kv_cache_dtype": kv_cache_dtype, "max_tokens": max_tokens})
    # Planning comes first, so that a bad option leaves the model as it was.
    devices = {next(layer.module.parameters()).device for layer in layers.values()} - {torch.device("meta")}
    for device in devices or {torch.device("cpu")}:
        for layer in layers.values():
            plans.on(device, layer.spec)

    unpatch(model)
    for layer in layers.values():
        attention.install(layer.module, family, cuda_graphs)
    before = decoder.register_forward_pre_hook(hooks.BeginStep(family, plans), with_kwargs=True)
    after = decoder.register_forward_hook(hooks.finish_step, with_kwargs=True)
    setattr(decoder, HOOKS, (before, after))
    return model


def unpatch(model: Model) -> Model:
    """Restores stock attention and returns `model`. A model that is not patched is left alone."""
    decoder, _ = _decoder_of(model)
    from mla_dispatch.integrations.transformers import attention

    for handle in vars(decoder).pop(HOOKS, ()):
        handle.remove()
    for layer in decoder.layers:
        attention.remove(layer.self_attn)
    return model


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ConfigError(
            f"patch needs transformers {OLDEST} or newer ({error}); run pip install 'transformers>={OLDEST}'"
        ) from error
    return transformers


def _decoder_of(model: object) -> tuple[Any, Family]:
    """The stack of layers, under any head or wrapper."""
    _transformers()
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found = [(module, family) for module in modules if hasattr(module, "layers") and (family := family_of(module))]
    if len(found) != 1:
        raise ConfigError(
            f"model must be one DeepseekV4, Glm5Next, HYV4, DeepseekV32 or GlmMoeDsa model of transformers, got "
            f"{type(model).__name__}; other architectures, and classes loaded with trust_remote_code, are not supported"
        )
    return found[0]
