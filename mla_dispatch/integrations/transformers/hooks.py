"""Runs around the stack of layers: checks a call, and puts a Step in the place of the quadratic mask."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from mla_dispatch.errors import CaptureError, InputError
from mla_dispatch.integrations.transformers.cache import Ledger, adopt
from mla_dispatch.integrations.transformers.plans import Plans
from mla_dispatch.integrations.transformers.step import Step

POSITIONAL = ("input_ids", "attention_mask", "position_ids", "past_key_values", "inputs_embeds", "use_cache")
LAYER_TYPE = "deepseek_sparse_attention"


class BeginStep:
    def __init__(self, plans: Plans) -> None:
        self._plans = plans

    @torch.compiler.disable
    def __call__(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = dict(zip(POSITIONAL, args, strict=False), **kwargs)
        config = decoder.config
        _require_inference(decoder, call)
        inputs = call.get("input_ids") if call.get("inputs_embeds") is None else call["inputs_embeds"]
        if inputs is None:
            return None  # the model says what is missing
        if inputs.dim() < 2 or not inputs.numel():
            raise InputError(f"the input must be [batch, tokens] with at least one of each, got {list(inputs.shape)}")
        if inputs.is_cuda and torch.cuda.is_current_stream_capturing():
            raise CaptureError(
                "a patched model places its tokens on the host, which a graph cannot replay; run it eagerly"
            )

        cache, use_cache = call.get("past_key_values"), call.get("use_cache")
        if cache is None and (config.use_cache if use_cache is None else use_cache):
            cache = call["past_key_values"] = DynamicCache()
        ledger = Ledger() if cache is None else adopt(cache, config.num_hidden_layers)
        mask = call.get("attention_mask")
        if cache is None and mask is None:
            _refuse_packing(call.get("position_ids"))
        call["attention_mask"] = {LAYER_TYPE: Step(self._plans, ledger, _new_tokens(ledger, mask, *inputs.shape[:2]))}
        return (), call


@torch.compiler.disable
def finish_step(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    kwargs["attention_mask"][LAYER_TYPE].finish()


def _require_inference(decoder: Any, call: dict[str, Any]) -> None:
    if decoder.training:
        raise InputError("a patched model cannot be in training mode; call model.eval(), or unpatch(model) to train")
    if call.get("output_attentions", decoder.config.output_attentions):
        raise InputError("a patched model never forms attention weights; unpatch(model) to use output_attentions")
    if call.get("is_causal", vars(decoder.config).get("is_causal")) is False:
        raise InputError("a patched model attends causally; unpatch(model) to use is_causal=False")


def _refuse_packing(position_ids: Tensor | None) -> None:
    """Without a mask or a cache, transformers takes a jump in positions as the start of another sequence."""
    if position_ids is not None and bool((position_ids.diff() != 1).any()):
        raise InputError(
            "position_ids packs several sequences into a row, which a patched model cannot keep apart; "
            "give each a row of its own, with an attention_mask"
        )


def _new_tokens(ledger: Ledger, mask: object, sequences: int, columns: int) -> np.ndarray:
    """Which of this call's tokens are not padding. Reading the mask is the only sync of a pass."""
    past = ledger.columns
    if past and len(ledger.stored) != sequences:
        raise InputError(f"past_key_values holds {len(ledger.stored)} sequences, and the input has {sequences}")
    if mask is None:
        return np.ones((sequences, columns), dtype=bool)
    if not isinstance(mask, Tensor) or mask.dim() != 2 or len(mask) != sequences or mask.shape[1] < past + columns:
        found = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise InputError(
            f"attention_mask must be a padding mask of [{sequences}, {past + columns}], over cached and new tokens, "
            f"got {found}; unpatch(model) to use a mask of another kind"
        )
    real = mask.bool().cpu().numpy()
    if past and not np.array_equal(real[:, :past], ledger.stored):
        raise InputError(
            "attention_mask differs from the one that the cached tokens were stored under; "
            "extend that mask, or start a new cache"
        )
    return real[:, past : past + columns].copy()
