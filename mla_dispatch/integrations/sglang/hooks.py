"""What turning the plugin on does to SGLang."""

import re
from functools import cache
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.attention.dsa import dsa_indexer_kpool
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from mla_dispatch.integrations.sglang import backend, options, v4

ATTENTION = "sglang.srt.layers.attention"
INDEXER, POOLED = f"{ATTENTION}.dsa.dsa_indexer.Indexer", f"{ATTENTION}.dsa.dsa_indexer_kpool.IndexerKPool"
V4_BACKEND = f"{ATTENTION}.deepseek_v4_backend.DeepseekV4AttnBackend"


@cache
def sm_count() -> int:
    return torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count


HOOKS: dict[HookType, dict[str, Any]] = {
    HookType.BEFORE: {
        "sglang.srt.model_executor.model_runner.ModelRunner.load_model": options.refuse_unsupported,
        "sglang.srt.server_args.ServerArgs.resolve_once": options.choose_layout,
    },
    HookType.AROUND: {f"{V4_BACKEND}.__init__": v4.initialize},
    HookType.REPLACE: {
        f"{ATTENTION}.dsa_backend.DeepseekSparseAttnBackend": backend.DispatchBackend,
        f"{INDEXER}._get_topk_paged": backend.select,
        f"{INDEXER}._get_topk_ragged": backend.select,
        f"{POOLED}._get_topk_paged": backend.select,
        f"{POOLED}._get_topk_ragged": backend.select,
        f"{POOLED}._get_topk_ragged_kpool_plan": backend.select,
        f"{POOLED}._full_topk_for_short_sequence": backend.select_every_token,
        f"{V4_BACKEND}._forward_attention": v4.attend,
        f"{ATTENTION}.dsv4.indexer.C4IndexerBackendMixin.forward_c4_indexer": v4.select,
        # The rest spare FlashMLA, DeepGEMM and SGLang's top-k: their schedules, padded heads and guards.
        f"{INDEXER}._choose_sampled_prefill_topk": lambda indexer: None,
        f"{ATTENTION}.dsa.kpool_fp8_index.build_kpool_topk_v2_plan": lambda lengths: None,
        f"{ATTENTION}.dsa.utils.resolve_num_sms": sm_count,
        f"{ATTENTION}.dsa.utils.resolve_paged_mqa_logits_metadata_fn": lambda: lambda *_: torch.empty(0),
        f"{ATTENTION}.dsa_backend._flashmla_kv_padded_heads": lambda heads: heads,
        "sglang.kernels.ops.attention.flash_mla_sm120._validate_flashinfer_sparse_mla_backend": lambda **_: False,
        f"{V4_BACKEND}._use_sparse_prefill": lambda *_, **__: False,
        f"{ATTENTION}.deepseek_v4_backend._create_flashmla_metadata": lambda: None,
        f"{ATTENTION}.dsv4.metadata.PagedIndexerMetadata.__post_init__": v4.leave_out_schedules,
    },
}


@cache
def install() -> None:
    """SGLang applies the hooks later, and only logs one that fails. So each target is looked up here first."""
    for hooks in HOOKS.values():
        for target in hooks:
            # With the colon, which goes before the class or function, a failed import gives its own error.
            resolve_name(re.sub(r"\.(?=[A-Z]|\w+$)", ":", target, count=1))
    for kind, hooks in HOOKS.items():
        for target, hook in hooks.items():
            HookRegistry.register(target, hook, kind)
    dsa_indexer_kpool.deep_gemm = SimpleNamespace(get_num_sms=sm_count)  # all that its constructor asks
