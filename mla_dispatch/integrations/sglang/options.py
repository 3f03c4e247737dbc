"""Which of SGLang's models and options the plugin serves."""

from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.runtime_context import attention_backends, get_exec, get_memory, get_parallel, get_spec

from mla_dispatch.errors import ConfigError
from mla_dispatch.integrations.sglang import SWITCH

# Under this name SGLang keeps 656-byte rows, and selects physical slots in every phase.
POOL_LAYOUT = "flashmla_kv"
PHASES = ("dsa_prefill_backend", "dsa_decode_backend")
V4 = "DeepseekV4ForCausalLM"
ARCHITECTURES = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", "Glm5NextForConditionalGeneration", V4)
V32_ALIAS = "DeepseekV3ForCausalLM"  # with an indexer, what SGLang makes of some V3.2 checkpoints


def choose_layout(server_args: Any) -> None:
    """SGLang derives the layout of its pools from these names. None of their kernels will run."""
    for phase in PHASES:
        if getattr(server_args, phase) is None:
            setattr(server_args, phase, POOL_LAYOUT)
    if server_args.dsv4_attn_backend == "auto":
        server_args.dsv4_attn_backend = "flashmla"


def refuse_unsupported(runner: Any) -> None:
    """Before the weights load."""
    if reasons := list(_obstacles(runner)):
        raise ConfigError(f"the mla-dispatch plugin cannot serve {', '.join(reasons)}; change that, or unset {SWITCH}")


def _obstacles(runner: Any) -> Iterator[str]:
    config, kernel, parallel = runner.model_config.hf_text_config, get_exec().kernel, get_parallel()
    architecture = runner.model_config.hf_config.architectures[0]
    known = architecture in ARCHITECTURES or (architecture == V32_ALIAS and hasattr(config, "index_topk"))
    if not known and not runner.is_draft_worker:
        yield f"{architecture} (it knows DeepSeek-V3.2, DeepSeek-V4, GLM-5 and GLM-5.3-Flash)"
    if getattr(config, "model_type", "").startswith("deepseek_v41"):
        yield "DeepSeek-V4.1"
    if runner.model_config.dtype != torch.bfloat16:
        yield f"--dtype {runner.model_config.dtype}"
    wanted = "dsv4" if architecture == V4 else "dsa"
    for backend in set(attention_backends()):
        if known and backend != wanted:
            yield f"--attention-backend {backend}"
    for phase in PHASES:
        if wanted == "dsa" and getattr(kernel, phase) != POOL_LAYOUT:
            yield f"--{phase.replace('_', '-')} {getattr(kernel, phase)}"
    options = {
        "context parallelism": parallel.attn_dcp_size > 1 or parallel.attn_cp_size > 1,
        "--enable-hisparse": get_memory().enable_hisparse,
        "--enable-two-batch-overlap": get_exec().overlap.enable_two_batch_overlap,
        "--enable-return-indexer-topk": get_exec().features.enable_return_indexer_topk,
        "--enable-dsa-fp4-indexer": kernel.enable_dsa_fp4_indexer,
        "--enable-deepseek-v4-fp4-indexer": kernel.enable_deepseek_v4_fp4_indexer,
        "--speculative-algorithm DSPARK": get_spec().speculative_algorithm == "DSPARK",
        "SGLANG_DSA_FUSE_TOPK=0": not envs.SGLANG_DSA_FUSE_TOPK.get(),
    }
    yield from (name for name, given in options.items() if given)
