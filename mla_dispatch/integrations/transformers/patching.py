"""Moves a model onto mla-dispatch, and back. Imports transformers only when it is called."""

from typing import Any, TypeVar

import torch
from torch import nn

from mla_dispatch.errors import ConfigError
from mla_dispatch.integrations.transformers.plans import Plans
from mla_dispatch.spec import ModelSpec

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
    decoder = _decoder_of(model)
    from mla_dispatch.integrations.transformers import attention, hooks

    modules = [layer.self_attn for layer in decoder.layers]
    for module in modules:
        attention.require_supported(module)
    if max_context is None:
        max_context = decoder.config.max_position_embeddings
    options = {**options, "kv_cache_dtype": kv_cache_dtype, "max_tokens": max_tokens}
    plans = Plans(_spec_of(modules[0]), max_context, options)
    # Planning comes first, so that a bad option leaves the model as it was.
    devices = {next(module.parameters()).device for module in modules} - {torch.device("meta")}
    for device in devices or {torch.device("cpu")}:
        plans.on(device)

    unpatch(model)
    for module in modules:
        attention.install(module, cuda_graphs)
    before = decoder.register_forward_pre_hook(hooks.BeginStep(plans), with_kwargs=True)
    after = decoder.register_forward_hook(hooks.finish_step, with_kwargs=True)
    setattr(decoder, HOOKS, (before, after))
    return model


def unpatch(model: Model) -> Model:
    """Restores stock attention and returns `model`. A model that is not patched is left alone."""
    decoder = _decoder_of(model)
    from mla_dispatch.integrations.transformers import attention

    for handle in vars(decoder).pop(HOOKS, ()):
        handle.remove()
    for layer in decoder.layers:
        attention.remove(layer.self_attn)
    return model


def _decoder_of(model: object) -> Any:
    """The stack of layers, under any head or wrapper."""
    try:
        from transformers import DeepseekV32Model, GlmMoeDsaModel
    except ImportError as error:
        raise ConfigError(
            f"patch needs transformers 5.17 ({error}); run pip install 'mla-dispatch[transformers]'"
        ) from error
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found = [module for module in modules if isinstance(module, DeepseekV32Model | GlmMoeDsaModel)]
    if len(found) != 1:
        raise ConfigError(
            f"model must be one DeepseekV32 or GlmMoeDsa model of transformers, got {type(model).__name__}; "
            "other architectures, and classes loaded with trust_remote_code, are not supported"
        )
    return found[0]


def _spec_of(module: Any) -> ModelSpec:
    config = module.config
    return ModelSpec(
        num_heads=module.num_heads,
        index_heads=config.index_n_heads,
        topk=config.index_topk,
        softmax_scale=module.scaling,
        kv_lora_rank=module.kv_lora_rank,
        rope_dim=module.qk_rope_head_dim,
        index_dim=config.index_head_dim,
    )
