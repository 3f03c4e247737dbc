"""From vLLM's config to a plan, which all layers of the same shape share."""

from weakref import WeakValueDictionary

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from mla_dispatch.errors import ConfigError
from mla_dispatch.facts import FP8_DS_MLA, Scales
from mla_dispatch.matrix.cache_formats import resolve_cache_format
from mla_dispatch.matrix.loading import load_matrix
from mla_dispatch.runtime.plan import Plan
from mla_dispatch.runtime.planner import plan as make_plan
from mla_dispatch.spec import ModelSpec

PAGE_SIZE = 64

logger = init_logger("vllm.mla_dispatch")  # vLLM prints only the loggers under its own name

_plans: WeakValueDictionary[tuple[object, ...], Plan] = WeakValueDictionary()


def canonical_cache_dtype(requested: str) -> str:
    """vLLM's name for the format that a plan on this GPU makes of `requested`."""
    capability = current_platform.get_device_capability()
    cache_format, *_ = resolve_cache_format(load_matrix(None), requested, capability.to_int() if capability else None)
    return FP8_DS_MLA if cache_format == FP8_DS_MLA else requested


def cache_scales(config: VllmConfig) -> Scales:
    """vLLM's fused writer and ours both round scales to powers of two. A connector may bring anyone's pages."""
    return "pow2" if config.kv_transfer_config is None else "arbitrary"


def plan_for(config: VllmConfig, spec: ModelSpec, kv_cache_dtype: str, device: torch.device) -> Plan:
    _refuse_unsupported(config)
    max_tokens, max_context = config.scheduler_config.max_num_batched_tokens, config.model_config.max_model_len
    key = (spec, kv_cache_dtype, device, max_tokens, max_context, cache_scales(config))
    if (plan := _plans.get(key)) is not None:
        return plan
    ranks = get_tp_group()
    with torch.device("cpu"), set_default_torch_dtype(torch.float32):  # vLLM changes both while it builds a model
        plan = make_plan(
            spec,
            FP8_DS_MLA if kv_cache_dtype == FP8_DS_MLA else "bf16",
            device=device,
            page_size=PAGE_SIZE,
            max_tokens=max_tokens,
            max_context=max_context,
            group=ranks.cpu_group if ranks.world_size > 1 else None,
        )
        _bind_for_engine_caches(plan, cache_scales(config))
    logger.info("mla-dispatch chose:\n%s", plan.explain())
    _plans[key] = plan
    return plan


def _bind_for_engine_caches(plan: Plan, scales: Scales) -> None:
    """vLLM measures free memory and asks about graphs before its caches exist. Their pages may be strided."""
    spare = plan.allocate_cache(4)
    assert spare.kv is not None
    assert spare.index is not None
    for step in (1, 2):
        plan.wrap_cache(spare.kv[::step], None, scales=scales)
        plan.wrap_cache(None, spare.index[::step])


def _refuse_unsupported(config: VllmConfig) -> None:
    """What vLLM's own validation of a backend does not ask about."""
    if config.parallel_config.use_ubatching:
        raise ConfigError("mla-dispatch has one workspace, which micro-batches cannot share; drop --enable-dbo")
    if (dtype := config.attention_config.indexer_kv_dtype) not in ("auto", "fp8"):
        raise ConfigError(f"the mla-dispatch plugin reads an fp8 indexer cache; drop indexer_kv_dtype={dtype}")
