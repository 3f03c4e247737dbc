"""Absorbed sparse MLA, as subclasses of the stock attention modules."""

from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.models.deepseek_v32.modeling_deepseek_v32 import DeepseekV32Attention
from transformers.models.glm_moe_dsa.modeling_glm_moe_dsa import GlmMoeDsaAttention

from mla_dispatch.errors import ConfigError, InputError
from mla_dispatch.integrations.transformers.cache import Ledger, PagedLayer
from mla_dispatch.integrations.transformers.projections import Projected, project, project_out
from mla_dispatch.integrations.transformers.replay import Replay
from mla_dispatch.integrations.transformers.rotation import Rotations, rotations
from mla_dispatch.integrations.transformers.step import Chunk, Step
from mla_dispatch.integrations.transformers.weights import UpProjection


class _Absorbed:
    index_interleaved: bool
    up_projection: UpProjection
    replay: Replay | None

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.up_projection.forget()  # or it would pin the weights that `model.to` is replacing
        if self.replay is not None:
            self.replay.forget()
        return super()._apply(*args, **kwargs)  # type: ignore[misc]


class PatchedDeepseekV32Attention(_Absorbed, DeepseekV32Attention):
    index_interleaved = False

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Step,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        return _forward(self, hidden_states, position_embeddings, attention_mask, past_key_values)[0], None


class PatchedGlmMoeDsaAttention(_Absorbed, GlmMoeDsaAttention):
    index_interleaved = True
    passes_selection: bool

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Step,
        past_key_values: Any = None,
        prev_topk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None, Tensor | None]:
        """The third value is cache slots, [tokens that are not padding, topk], if the next layer shares them."""
        output, selection = _forward(
            self, hidden_states, position_embeddings, attention_mask, past_key_values, prev_topk_indices
        )
        return output, None, selection


PATCHED = {DeepseekV32Attention: PatchedDeepseekV32Attention, GlmMoeDsaAttention: PatchedGlmMoeDsaAttention}
STOCK = {patched: stock for stock, patched in PATCHED.items()}


def require_supported(module: Any) -> None:
    if type(module) not in PATCHED and type(module) not in STOCK:
        raise ConfigError(f"a layer's attention is a {type(module).__name__}; patch replaces only the stock classes")
    if module.q_lora_rank is None:
        raise ConfigError("the config has no q_lora_rank, and the indexer reads the query's latent")
    if module.layer_idx == 0 and module.indexer is None:
        raise ConfigError("the first layer has no selection to share; indexer_types must start with 'full'")
    if hasattr(module.kv_b_proj.weight, "device_mesh"):
        raise ConfigError("patch cannot run attention that tp_plan has sharded; load the model with a device_map")


def install(module: Any, cuda_graphs: bool) -> None:
    module.replay = Replay() if cuda_graphs else None
    module.up_projection = UpProjection(module.num_heads, module.qk_nope_head_dim)
    following = (getattr(module.config, "indexer_types", None) or [])[module.layer_idx + 1 :]
    module.passes_selection = following[:1] == ["shared"]
    _set_class(module, PATCHED[type(module)])


def remove(module: Any) -> None:
    if type(module) in STOCK:
        _set_class(module, STOCK[type(module)])
        del module.replay, module.up_projection, module.passes_selection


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
def _forward(
    module: Any, hidden: Tensor, angles: tuple[Tensor, Tensor], step: Step, cache: Any, shared: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    if not isinstance(step, Step):
        raise InputError("a patched layer runs only inside its model; call model(...), or unpatch(model)")
    if not torch.is_grad_enabled():
        return _attend(module, hidden, angles, step, cache, shared)
    with torch.no_grad():
        output, selection = _attend(module, hidden, angles, step, cache, shared)
    return _NoGradient.apply(output, hidden, *module.parameters()), selection


def _attend(
    module: Any, hidden: Tensor, angles: tuple[Tensor, Tensor], step: Step, cache: Any, shared: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    sequences, columns, width = hidden.shape
    device, indexed = hidden.device, module.indexer is not None
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else hidden.dtype
    plan, pages_each, chunks = step.on(device)
    layer = PagedLayer(Ledger(), first=False) if cache is None else cache.layers[module.layer_idx]
    pool = layer.reserve(plan, sequences, pages_each, indexed)
    keys, values = module.up_projection.halves(module.kv_b_proj, dtype, device)
    flat = hidden.reshape(-1, width)

    selection = None
    if not indexed:
        assert shared is not None
        selection = shared.to(device)
    elif module.passes_selection:
        selection = torch.empty(step.tokens, plan.spec.topk, dtype=torch.int32, device=device)

    def run(inputs: Projected, chunk: Chunk, slots: Any) -> Tensor:
        plan.write(pool, inputs.latent, inputs.rope, inputs.index_key, chunk.slots)
        if indexed:
            slots = plan.select(pool, inputs.index_q, inputs.index_weights, chunk.batch, out=slots)
        return project_out(module, plan.attend(pool, inputs.q, slots), values)

    if len(chunks) == 1 and not step.padded:  # every decode step: its layers share the rotations, and copy nothing
        if (device, dtype) not in step.rotations:
            step.rotations[device, dtype] = _rotations(module, angles, hidden, chunks[0], dtype)
        turns, replay = step.rotations[device, dtype], module.replay
        if replay is None or columns > 1:
            output = run(project(module, flat, turns, keys), chunks[0], selection)
        else:
            with replay.lock:
                output = run(replay.project(module, flat, turns, keys), chunks[0], selection)
    else:
        output = flat.new_zeros(flat.shape, dtype=dtype)
        for chunk in chunks:
            turns = _rotations(module, angles, hidden, chunk, dtype)
            slots = None if selection is None else selection[chunk.span]
            output[chunk.source] = run(project(module, flat[chunk.source], turns, keys), chunk, slots)
    return output.view(sequences, columns, width), selection if module.passes_selection else None


def _rotations(
    module: Any, angles: tuple[Tensor, Tensor], hidden: Tensor, chunk: Chunk, dtype: torch.dtype
) -> Rotations:
    sequences, columns, _ = hidden.shape
    tables = (table.to(hidden.device).expand(sequences, columns, -1).flatten(0, 1) for table in angles)
    cos, sin = (table[chunk.source].to(dtype) for table in tables)
    return rotations(cos, sin, module.config.index_head_dim, module.index_interleaved)
