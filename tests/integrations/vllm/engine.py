"""Drives vLLM's own layers, cache planner and metadata code as its GPU worker does, on CPU tensors.

Two things are not vLLM's own. Its compiled CUDA extension is an empty module, and the platform is its CPU one
with the CUDA one's backend selection, since the CPU one refuses sparse attention. Triton kernels are interpreted.
"""

# ruff: noqa: E402
import json
import os
import sys
import types
from contextlib import contextmanager

import pytest
import torch

if not os.environ.get("MLA_DISPATCH_TEST_VLLM"):
    pytest.skip("needs the real vLLM, a large install: run tools/test-vllm.sh", allow_module_level=True)

import vllm.platforms
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability

sys.modules["vllm._C_stable_libtorch"] = types.ModuleType("vllm._C_stable_libtorch")
from vllm.platforms.cuda import CudaPlatformBase


class Platform(CpuPlatform):
    capability = DeviceCapability(9, 0)
    get_attn_backend_cls = CudaPlatformBase.__dict__["get_attn_backend_cls"]

    @classmethod
    def get_device_capability(cls, device_id=0):
        return cls.capability

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """The CPU platform would impose the block size of its own MLA backend."""


vllm.platforms.current_platform = Platform()

from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLAAttention
from vllm.models.deepseek_v32.attention import DeepseekV32Attention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, get_kv_cache_configs
from vllm.v1.worker.gpu import attn_utils

PAGE, PAGES, MAX_TOKENS, MAX_CONTEXT, MAX_REQUESTS = 64, 24, 128, 300, 6
MODEL = {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "dtype": "bfloat16",
    "vocab_size": 128,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 64,
    "v_head_dim": 32,
    "index_n_heads": 4,
    "index_head_dim": 128,
    "index_topk": 32,
    "max_position_embeddings": 512,
    "num_nextn_predict_layers": 1,
}


def make_config(folder, model=(), **options):
    (folder / "config.json").write_text(json.dumps(MODEL | dict(model)))
    defaults = {
        "attention_backend": "CUSTOM",
        "max_model_len": MAX_CONTEXT,
        "max_num_batched_tokens": MAX_TOKENS,
        "max_num_seqs": MAX_REQUESTS,
        "num_gpu_blocks_override": PAGES,
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["none"]},  # vLLM's torch twins of its compiled ops
    }
    return EngineArgs(model=str(folder), skip_tokenizer_init=True, **defaults | options).create_engine_config()


def join_ranks(config, rendezvous, rank=0):
    parallel = config.parallel_config
    with set_current_vllm_config(config):
        init_distributed_environment(parallel.world_size, rank, f"file://{rendezvous}", rank, "gloo")
        initialize_model_parallel(parallel.tensor_parallel_size, parallel.pipeline_parallel_size)


class Engine:
    """`fused` is the attention that vLLM runs on CUDA; the other is its generic one, which calls the indexer op."""

    def __init__(self, config, fused=True, layers=(0, 1)):
        self.config, self.fused = config, fused
        self.selected = torch.full((MAX_TOKENS, MODEL["index_topk"]), 12345, dtype=torch.int32)
        with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
            self.layers = [self._layer(f"model.layers.{number}.self_attn", fused) for number in layers]
        self.attention = [layer if fused else layer.mla_attn.mla_attn for layer in self.layers]
        self._load_random_weights()
        self.table = torch.zeros((MAX_REQUESTS, 6), dtype=torch.int32)
        self.seq_lens = torch.zeros(MAX_REQUESTS, dtype=torch.int32)

    def allocate_caches(self, layout="LBNHC"):
        config, cpu = self.config, torch.device("cpu")
        with set_current_vllm_config(config):
            CudaPlatformBase.update_block_size_for_backend(config)
            layers = [attn_utils.get_kv_cache_layer_configs(config)]
            resolve_kv_cache_layout(config, [[layout]], layers[0].values())
            (self.caches,) = get_kv_cache_configs(config, layers, [1 << 30], get_global_kv_cache_groups(config, layers))
            self.groups, self.graph_support, sizes = attn_utils.init_attn_backend(self.caches, config, cpu)
            context = config.compilation_config.static_forward_context
            self.tensors = attn_utils.init_kv_cache(
                context, self.caches, cpu, sizes, config, attn_groups=self.groups[0]
            )
        return self

    @contextmanager
    def step(self, seq_lens, query_lens, padded_tokens=0):
        """Enters one step over the first rows of `table`. Yields the tokens' positions."""
        requests, tokens = len(seq_lens), max(sum(query_lens), padded_tokens)
        self.seq_lens[:requests] = torch.tensor(seq_lens)
        starts = torch.tensor([0, *query_lens]).cumsum(0).int()
        positions, slots = torch.zeros(tokens, dtype=torch.int64), torch.full((1, tokens), -1)
        for request, (length, count) in enumerate(zip(seq_lens, query_lens, strict=True)):
            rows, new = slice(starts[request], starts[request + 1]), torch.arange(length - count, length)
            positions[rows], slots[0, rows] = new, self.table[request, new // PAGE] * PAGE + new % PAGE
        self.metadata = attn_utils.build_attn_metadata(
            self.groups,
            num_reqs=requests,
            num_tokens=tokens,
            query_start_loc_gpu=starts,
            query_start_loc_cpu=starts,
            max_query_len=max(query_lens),
            seq_lens=self.seq_lens,
            max_seq_len=max(seq_lens),
            block_tables=[self.table[:requests]],
            slot_mappings=slots,
            kv_cache_config=self.caches,
        )
        by_layer = attn_utils.build_slot_mappings_by_layer(slots, self.caches)
        with set_forward_context(self.metadata, self.config, tokens, slot_mapping=by_layer), torch.inference_mode():
            yield positions

    def forward(self, layer, positions, hidden):
        return self.layers[layer](positions, hidden, *([] if self.fused else [None]))

    def _layer(self, prefix, fused):
        config, model = self.config, self.config.model_config.hf_config
        if fused:
            return DeepseekV32Attention(config, model, prefix, self.selected)
        names = ("hidden_size", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "q_lora_rank", "kv_lora_rank")
        return DeepseekV2MLAAttention(
            config,
            model,
            num_heads=model.num_attention_heads,
            cache_config=config.cache_config,
            prefix=prefix,
            topk_indices_buffer=self.selected,
            **{name: MODEL[name] for name in names},
        )

    def _load_random_weights(self):
        torch.manual_seed(0)
        for layer in self.layers:
            for weight in layer.parameters():
                if weight.dim() == 2:
                    weight.data.normal_(std=weight.shape[1] ** -0.5)
            for module in layer.modules():
                module.cpu_linear = torch.nn.functional.linear  # in place of the CPU build's compiled GEMM
        for attention in self.attention:
            attention.process_weights_after_loading()
