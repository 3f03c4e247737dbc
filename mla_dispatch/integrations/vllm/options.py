"""Which of vLLM's models and options the plugin serves."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from mla_dispatch.errors import ConfigError
from mla_dispatch.integrations.vllm.compatibility import SWITCH

CACHE_DTYPES = ["auto", "bfloat16", "fp8", "fp8_e4m3", "fp8_ds_mla"]
CONTEXT_PARALLEL, ADAPTIVE = "--decode-context-parallel-size", "enable_adaptive_verification"
INVARIANT, MONOKERNEL = "VLLM_BATCH_INVARIANT", "--monokernel"
FLASH_POOL = 4
WAY_OUT = f"To serve without the plugin, leave out {SWITCH} and --attention-backend CUSTOM"

logger = init_logger("vllm.mla_dispatch")  # vLLM prints only the loggers under its own name


class Family(NamedTuple):
    name: str
    block_size: int
    lacks: tuple[str, ...] = ()
    hybrid: bool = False  # vLLM then grows its blocks to hold a recurrent state, so any multiple must do


V32 = Family("DeepSeek-V3.2", 64)
FLASH = Family("GLM-5.3-Flash", 256, (CONTEXT_PARALLEL, ADAPTIVE, INVARIANT, MONOKERNEL), hybrid=True)
V4 = Family("DeepSeek-V4", 256, (CONTEXT_PARALLEL, INVARIANT))
V41 = Family("DeepSeek-V4.1", 128, (CONTEXT_PARALLEL, INVARIANT, MONOKERNEL))
FAMILIES = {  # by the model_type of the language model
    "deepseek_v3": V32,
    "deepseek_v32": V32,
    "glm_moe_dsa": Family("GLM-5", 64),
    "hy_v4": Family("Hy4", 64, (CONTEXT_PARALLEL,)),
    "glm5_next_text": FLASH,
    "deepseek_v4": V4,
    "deepseek_v41": V41,
}


def family_of(config: VllmConfig) -> Family | None:
    model = config.model_config.hf_text_config
    family = FAMILIES.get(model.model_type) if getattr(model, "index_topk", None) else None
    if family is FLASH and model.index_kpool != FLASH_POOL:
        return None
    return None if family is V4 and getattr(model, "vision_n_layers", None) else family  # its windows span images


def is_ours(config: VllmConfig) -> bool:
    attention = config.attention_config
    return attention.backend_per_kind.get("mla_attention", attention.backend) is AttentionBackendEnum.CUSTOM


def choose_backend(config: VllmConfig) -> None:
    """The choice travels to the workers in the config, so one that lacks the plugin cannot go its own way."""
    attention, known = config.attention_config, family_of(config) is not None
    unchosen = attention.backend is None and "mla_attention" not in attention.backend_per_kind
    if known and unchosen:
        attention.backend = AttentionBackendEnum.CUSTOM
    if is_ours(config) and known:
        refuse_unsupported(config)
    elif known:
        logger.warning("mla-dispatch leaves this model to the attention backend that you named; drop it to use ours")
    else:
        served = ", ".join(dict.fromkeys(family.name for family in FAMILIES.values()))
        unknown = f"the mla-dispatch plugin does not serve {config.model_config.architecture} (it knows {served})"
        if is_ours(config):
            raise ConfigError(f"{unknown}; drop --attention-backend CUSTOM")
        logger.warning("%s, and leaves it to vLLM", unknown)


def refuse_unsupported(config: VllmConfig) -> None:
    if (family := family_of(config)) and (changes := list(_changes_needed(config, family))):
        raise ConfigError(f"to serve {family.name} with the mla-dispatch plugin, {'; '.join(changes)}. {WAY_OUT}")


def is_adaptive(config: VllmConfig) -> bool:
    return config.speculative_config is not None and config.speculative_config.enable_adaptive_verification


def _changes_needed(config: VllmConfig, family: Family) -> Iterator[str]:
    cache, parallel, attention = config.cache_config, config.parallel_config, config.attention_config
    fits = not cache.block_size % family.block_size if family.hybrid else cache.block_size == family.block_size
    if cache.user_specified_block_size and not fits:
        yield f"drop --block-size {cache.block_size} or make it {family.block_size}"
    if config.model_config.dtype != torch.bfloat16:
        yield "pass --dtype bfloat16"
    if cache.cache_dtype not in CACHE_DTYPES:
        yield f"pass --kv-cache-dtype fp8 in place of {cache.cache_dtype}"
    split_context = parallel.decode_context_parallel_size > 1
    asked = {CONTEXT_PARALLEL: split_context, ADAPTIVE: is_adaptive(config), INVARIANT: envs.VLLM_BATCH_INVARIANT}
    asked[MONOKERNEL] = config.kernel_config.monokernel
    unwanted = {name: asked[name] for name in family.lacks} | {
        f"indexer_kv_dtype={attention.indexer_kv_dtype}": attention.indexer_kv_dtype not in ("auto", "fp8"),
        "--enable-dbo": parallel.use_ubatching,  # micro-batches cannot share a plan's workspace
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "hisparse_config": attention.hisparse_config is not None,
        # A connector may deal the context out anew, after we have planned.
        f"either {CONTEXT_PARALLEL} or the KV connector": split_context and config.kv_transfer_config is not None,
        # Its drafts read the target's picks as positions.
        "the dfly speculative method": getattr(config.speculative_config, "method", None) == "dfly",
    }
    yield from (f"drop {name}" for name, given in unwanted.items() if given)
