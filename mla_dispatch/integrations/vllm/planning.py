"""From vLLM's config to a plan, which all layers of the same shape share, and from its tensors to caches."""

from typing import Any, Literal

import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.platforms import current_platform
from vllm.v1.attention.backend import max_decode_query_len

from mla_dispatch.facts import FP8_DS_MLA, Scales
from mla_dispatch.inputs.cache import Cache
from mla_dispatch.integrations.common.plans import shared_plan
from mla_dispatch.integrations.vllm.options import logger, refuse_unsupported
from mla_dispatch.matrix.cache_formats import resolve_cache_format
from mla_dispatch.matrix.loading import load_matrix
from mla_dispatch.runtime.plan import Plan
from mla_dispatch.spec import ModelSpec

DS_MLA_ROW_BYTES = 656  # vLLM keeps room for RoPE even in a model that has none


def canonical_cache_dtype(requested: str) -> str:
    """vLLM's name for the format that a plan on this GPU makes of `requested`."""
    capability = current_platform.get_device_capability()
    cache_format, *_ = resolve_cache_format(load_matrix(None), requested, capability.to_int() if capability else None)
    return FP8_DS_MLA if cache_format == FP8_DS_MLA else requested


def cache_scales(config: VllmConfig) -> Scales:
    """vLLM's fused writer and ours both round scales to powers of two. A connector may bring anyone's pages."""
    return "pow2" if config.kv_transfer_config is None else "arbitrary"


def plan_for(
    config: VllmConfig,
    spec: ModelSpec,
    kv_cache_dtype: str,
    device: torch.device,
    page_size: int,
    other_page_size: int | None = None,
    **options: Any,
) -> Plan:
    """`other_page_size` is that of a pool whose pages are not the plan's. `options` are those of `plan`."""
    refuse_unsupported(config)

    def prepare(plan: Plan) -> None:
        _bind_for_engine_caches(plan, {page_size, other_page_size or page_size}, cache_scales(config))
        if config.kernel_config.enable_jit_warmup and device.type == "cuda":  # else a request would wait for NVRTC
            plan.warmup(max_next_n=max_decode_query_len(config))
        logger.info("mla-dispatch chose:\n%s", plan.explain())

    ranks, earlier = get_tp_group(), plans_in(config)
    usual = {
        "device": device,
        "page_size": page_size,
        "max_tokens": config.scheduler_config.max_num_batched_tokens,
        "max_context": config.model_config.max_model_len,
        "batch_invariant": envs.VLLM_BATCH_INVARIANT,
        "group": ranks.cpu_group if ranks.world_size > 1 else None,
        "share_workspace": earlier[0] if earlier else None,
    }
    return shared_plan(spec, "fp8" if kv_cache_dtype == FP8_DS_MLA else "bf16", prepare, **usual | options)


def plans_in(config: VllmConfig) -> list[Plan]:
    layers = config.compilation_config.static_forward_context.values()
    return [plan for layer in layers for plan in getattr(getattr(layer, "impl", layer), "dispatch_plans", ())]


def wrapped(plan: Plan, part: Literal["kv", "index"], pool: Tensor, scales: Scales) -> Cache:
    """Kept on vLLM's tensor, and made of an alias of it, so that both go when vLLM frees its caches."""
    known = vars(pool).setdefault("dispatch_caches", {})
    if plan not in known:
        kv, index = (pool.data, None) if part == "kv" else (None, pool.data)
        known[plan] = plan.wrap_cache(kv, index, scales=scales)
    return known[plan]


def _bind_for_engine_caches(plan: Plan, page_sizes: set[int], scales: Scales) -> None:
    """vLLM measures free memory and asks about graphs before its caches exist. Their pages may be strided."""
    index = plan.allocate_cache(4).index
    for page_size in sorted(page_sizes):
        kv = plan.allocate_cache(4, index=False, page_size=page_size).part("kv")
        if plan.cache_format == FP8_DS_MLA:
            kv = kv.new_zeros(4, page_size, DS_MLA_ROW_BYTES)
        for step in (1, 2):
            plan.wrap_cache(kv[::step], None, scales=scales)
            if index is not None:
                plan.wrap_cache(None, index[::step])
