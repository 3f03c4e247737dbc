"""Runs around the stack of layers: checks a call, and puts a Step in the place of the quadratic mask."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from mla_dispatch.errors import CaptureError, InputError
from mla_dispatch.inputs.staging import send
from mla_dispatch.integrations.transformers.cache import Ledger, adopt
from mla_dispatch.integrations.transformers.families import CACHE_NAMES, V4, Family, parameters
from mla_dispatch.integrations.transformers.plans import Plans
from mla_dispatch.integrations.transformers.step import Step
from mla_dispatch.integrations.transformers.survey import survey

SPARSE_TYPES = ("indexed_attention", "deepseek_sparse_attention")  # renamed in 5.18
PACKED = (
    "{} packs several sequences into a row, which a patched model cannot keep apart; "
    "give each a row of its own, with an attention_mask"
)


class BeginStep:
    def __init__(self, family: Family, plans: Plans) -> None:
        self._family = family
        self._plans = plans
        self._names = parameters(family.stock("Model"))

    @torch.compiler.disable
    def __call__(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = dict(zip(self._names, args, strict=False), **kwargs)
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

        layers = survey(decoder, self._family)
        given = [cache for name in CACHE_NAMES if (cache := call.pop(name, None)) is not None]
        cache, use_cache = given[-1] if given else None, call.get("use_cache")
        if cache is None and (config.use_cache if use_cache is None else use_cache):
            cache = DynamicCache()
        call[next(name for name in CACHE_NAMES if name in self._names)] = cache
        ledger = Ledger() if cache is None else adopt(cache, config, layers)
        mask = call.get("attention_mask")
        if cache is None and mask is None:
            _refuse_packing(call.get("position_ids"))
        step = Step(self._plans, layers, cache, ledger, _new_tokens(ledger, mask, *inputs.shape[:2]))

        masks: dict[str, Any] = dict.fromkeys((*SPARSE_TYPES, *(config.layer_types or ())), step)
        if "linear_attention" in masks:
            padded = step.padded and inputs.shape[1] > 1
            masks["linear_attention"] = send(step.new, torch.int32, inputs.device).bool() if padded else None
        if self._family == V4 and mask is not None and call.get("position_ids") is None:
            call["position_ids"] = send(step.positions(), torch.int64, inputs.device)  # as its entries count them
        call["attention_mask"] = masks
        return (), call


@torch.compiler.disable
def finish_step(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    kwargs["attention_mask"][SPARSE_TYPES[0]].finish()


def _require_inference(decoder: Any, call: dict[str, Any]) -> None:
    if decoder.training:
        raise InputError("a patched model cannot be in training mode; call model.eval(), or unpatch(model) to train")
    if call.get("output_attentions", decoder.config.output_attentions):
        raise InputError("a patched model never forms attention weights; unpatch(model) to use output_attentions")
    if call.get("is_causal", vars(decoder.config).get("is_causal")) is False:
        raise InputError("a patched model attends causally; unpatch(model) to use is_causal=False")
    if call.get("cu_seq_lens_q") is not None:
        raise InputError(PACKED.format("cu_seq_lens_q"))


def _refuse_packing(position_ids: Tensor | None) -> None:
    """Without a mask or a cache, transformers takes a jump in positions as the start of another sequence."""
    if position_ids is not None and bool((position_ids.diff() != 1).any()):
        raise InputError(PACKED.format("position_ids"))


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
