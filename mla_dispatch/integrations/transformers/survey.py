"""Looks over a model's attention before each pass, so that no hook or changed attribute goes unheeded."""

import functools
from typing import Any, NamedTuple

from torch.nn.modules import module as torch_modules

from mla_dispatch.errors import ConfigError
from mla_dispatch.integrations.transformers.families import GLM_NEXT, V4, Family
from mla_dispatch.spec import ModelSpec

# Their work is done by our kernels, or folded into other products, so they are not called as in stock.
REPLACED = ("compressor", "indexer", "scorer")
FOLDED = ("kv_b_proj", "rotary_emb")


class Layer(NamedTuple):
    module: Any
    spec: ModelSpec
    hooked_parts: bool  # then they are called once, on [sequences, columns, ...], as in stock
    shows_picks: bool = False  # a hook may read what the layer hands to the next


def survey(decoder: Any, family: Family) -> dict[int, Layer]:
    """The layers with sparse attention, by number."""
    layers, stock, linear = {}, family.stock("Attention"), family.stock("LinearAttention")
    blocks = list(decoder.layers)[: decoder.config.num_hidden_layers]
    indexer = None
    for block in blocks:
        module = block.self_attn
        if linear and isinstance(module, linear):
            indexer = None
            continue
        if getattr(type(module), "stock", type(module)) is not stock:
            raise ConfigError(f"a layer's attention is a {type(module).__name__}; patch takes only the stock classes")
        hooked = _check_parts(module, f"layers.{module.layer_idx}.self_attn", family.source)
        if family == V4:
            fields = _compressed_fields(module)
        else:
            indexer = module.indexer or indexer
            fields = _latent_fields(module, indexer, family)
        layers[module.layer_idx] = Layer(module, _spec(**fields), hooked)
    if not layers:
        raise ConfigError("the model's layer_types has no layer with sparse attention")
    if family.passes_picks and any(layer.hooked_parts or _reads_picks(blocks[n]) for n, layer in layers.items()):
        return {number: layer._replace(shows_picks=True) for number, layer in layers.items()}
    return layers


def has_hooks(module: Any) -> bool:
    everywhere = torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks
    return bool(module._forward_hooks or module._forward_pre_hooks or everywhere)


def rewired(module: Any) -> bool:
    """Whether it has been given another forward, other than by accelerate, whose wrapper only moves tensors."""
    own = module.__dict__.get("_old_forward" if "_hf_hook" in module.__dict__ else "forward")
    return own is not None and getattr(own, "__func__", None) is not type(module).forward


def _reads_picks(block: Any) -> bool:
    """transformers leaves hooks of its own behind after output_hidden_states, and they never do."""
    modules = block, block.self_attn
    hooks = [hook for part in modules for hook in (*part._forward_hooks.values(), *part._forward_pre_hooks.values())]
    return any(getattr(hook, "__name__", "") != "output_capturing_hook" for hook in hooks)


def _check_parts(module: Any, path: str, source: str) -> bool:
    """Whether any of them has a hook. Raises if one could not fire."""
    hooked = False
    for name, part in module._modules.items():
        if part is None:
            continue
        hooked |= has_hooks(part)
        if name in REPLACED or name in FOLDED:
            if part._forward_pre_hooks or (part._forward_hooks and name != "indexer"):
                raise ConfigError(
                    f"a patched model does not call {path}.{name} as stock does, so its hook cannot fire; "
                    "remove the hook, or unpatch(model). A forward hook on an indexer does fire"
                )
            if name in REPLACED and (type(part).__module__ != source or rewired(part)):
                raise ConfigError(
                    f"{path}.{name} is not the stock module, and a patched model would ignore that; "
                    "change the picks in a forward hook on the indexer, or unpatch(model)"
                )
        if part._modules:
            hooked |= _check_parts(part, f"{path}.{name}", source)
    return hooked


_spec = functools.lru_cache(maxsize=64)(ModelSpec)


def _latent_fields(module: Any, indexer: Any, family: Family) -> dict[str, Any]:
    if module.q_lora_rank is None:
        raise ConfigError("the config has no q_lora_rank, and the indexer reads the query's latent")
    if indexer is None:
        raise ConfigError(f"layer {module.layer_idx} has no selection to share; indexer_types must give it 'full'")
    _require_whole(module.kv_b_proj)
    fields = {
        "num_heads": module.num_heads,
        "index_heads": indexer.n_heads,
        "topk": indexer.index_topk,
        "softmax_scale": module.scaling,
        "kv_lora_rank": module.kv_lora_rank,
        "rope_dim": module.qk_rope_head_dim,
        "index_dim": indexer.head_dim,
        "sinks": "sinks" in module._parameters,
    }
    if family == GLM_NEXT and indexer.index_kpool > 1:
        if not indexer.index_kpool_always_select_tail:
            raise ConfigError("index_kpool_always_select_tail is false, and plan.select always appends the tail")
        fields |= {"index_ratio": indexer.index_kpool, "index_groups": "tail"}
    return fields


def _compressed_fields(module: Any) -> dict[str, Any]:
    _require_whole(module.q_b_proj)
    rope_dim, compressor = module.config.qk_rope_head_dim, module.compressor
    fields = {
        "num_heads": module.num_heads,
        "index_heads": 0,
        "topk": int(compressor is not None),  # without an indexer, each plan widens it to its context
        "softmax_scale": module.scaling,
        "kv_lora_rank": module.head_dim - rope_dim,
        "rope_dim": rope_dim,
        "value_dim": module.head_dim,
        "sinks": True,
        "window": module.config.sliding_window,
        "index_ratio": 1 if compressor is None else compressor.compress_rate,
    }
    if (indexer := indexer_of(module)) is not None:
        fields |= {"index_heads": indexer.num_heads, "topk": indexer.index_topk, "index_dim": indexer.head_dim}
    return fields


def indexer_of(module: Any) -> Any:
    return (module._modules.get("compressor") or module)._modules.get("indexer")


def _require_whole(linear: Any) -> None:
    if hasattr(linear.weight, "device_mesh"):
        raise ConfigError("patch cannot run attention that tp_plan has sharded; load the model with a device_map")
