"""Drives vLLM's own layers, cache planner and metadata code as its GPU worker does, on CPU tensors."""

import inspect
import json
from contextlib import contextmanager

import torch

from tests.integrations.vllm.cpu_as_cuda import CudaPlatformBase

# isort: split
from vllm.config import set_current_vllm_config
from vllm.distributed import get_dcp_group, get_tp_group, init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import MLAAttention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, get_kv_cache_configs
from vllm.v1.kv_cache_interface import get_block_table_width
from vllm.v1.worker.gpu import attn_utils

from tests.integrations.vllm import models

PAGE, PAGES, MAX_TOKENS, MAX_CONTEXT, MAX_REQUESTS = 64, 24, 128, 300, 6
SHARDED = ("q_b_proj", "kv_b_proj", "o_proj", "sink")


def make_config(folder, model=models.V32, **options):
    (folder / "config.json").write_text(json.dumps(model))
    models.register(model)
    defaults = {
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
        initialize_model_parallel(
            parallel.tensor_parallel_size, decode_context_model_parallel_size=parallel.decode_context_parallel_size
        )


class Engine:
    """`make_layer` is from models.py. Each of vLLM's cache groups has its block table in `tables`."""

    def __init__(self, config, make_layer=models.fused, layers=(0, 1), width=32):
        self.config, self.model = config, config.model_config.hf_text_config
        self.selected = torch.full((MAX_TOKENS, width), 12345, dtype=torch.int32)
        with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
            self.layers = [make_layer(config, f"model.layers.{n}.self_attn", self.selected) for n in layers]
        self.attention = [m for layer in self.layers for m in layer.modules() if isinstance(m, MLAAttention)]
        self._load_random_weights()
        self.seq_lens = torch.zeros(MAX_REQUESTS, dtype=torch.int32)

    def allocate_caches(self, layout="LBNHC"):
        """Also deals shuffled blocks to four requests, as far as they go. Block 0 is vLLM's spare."""
        config, cpu = self.config, torch.device("cpu")
        with set_current_vllm_config(config):
            CudaPlatformBase.update_block_size_for_backend(config)
            layers = [attn_utils.get_kv_cache_layer_configs(config)]
            resolve_kv_cache_layout(config, [[layout]], layers[0].values())
            (self.caches,) = get_kv_cache_configs(config, layers, [1 << 30], get_global_kv_cache_groups(config, layers))
            self.groups, self.graph_support, sizes = attn_utils.init_attn_backend(self.caches, config, cpu)
            context, groups = (
                config.compilation_config.static_forward_context,
                [each for kind in self.groups for each in kind],
            )
            self.tensors = attn_utils.init_kv_cache(context, self.caches, cpu, sizes, config, attn_groups=groups)
        free = (torch.randperm(self.caches.num_blocks - 1) + 1).tolist()
        self.block_sizes, self.tables = sizes, []
        for size, group in zip(sizes, self.caches.kv_cache_groups, strict=True):
            needed = group.max_num_blocks_per_req(config)
            self.tables.append(torch.zeros((MAX_REQUESTS, get_block_table_width(needed, size)), dtype=torch.int32))
            for request in range(min(4, len(free) // needed)):
                self.tables[-1][request, :needed] = torch.tensor([free.pop() for _ in range(needed)])
        return self

    def locate(self, cache_name, request, rows, ratio=1):
        """The slots of a request's `rows` in one cache, which may be a ring, and the ranks that hold them."""
        group = next(n for n, each in enumerate(self.caches.kv_cache_groups) if cache_name in each.layer_names)
        page, ranks = self.block_sizes[group] // ratio, get_dcp_group().world_size
        run = self.config.parallel_config.cp_kv_cache_interleave_size
        local = rows // (run * ranks) * run + rows % run
        blocks = local // page % self.caches.kv_cache_groups[group].max_num_blocks_per_req(self.config)
        return self.tables[group][request, blocks].long() * page + local % page, rows // run % ranks

    @contextmanager
    def step(self, seq_lens, query_lens, padded_tokens=0, host_lens=None):
        """Enters one step over the first rows of `tables`. Yields the tokens' positions.

        `host_lens` are the query lengths that the host believes in, under adaptive verification.
        """
        requests, tokens = len(seq_lens), max(sum(query_lens), padded_tokens)
        self.seq_lens[:requests] = torch.tensor(seq_lens)
        starts, host_starts = (torch.tensor([0, *n]).cumsum(0).int() for n in (query_lens, host_lens or query_lens))
        positions, slots = torch.zeros(tokens, dtype=torch.int64), torch.full((len(self.tables), tokens), -1)
        for request, (length, count) in enumerate(zip(seq_lens, query_lens, strict=True)):
            rows, new = slice(starts[request], starts[request + 1]), torch.arange(length - count, length)
            positions[rows] = new
            for number, group in enumerate(self.caches.kv_cache_groups):
                places, holders = self.locate(group.layer_names[0], request, new)
                slots[number, rows] = places.where(holders == get_dcp_group().rank_in_group, -1)
        self.metadata = attn_utils.build_attn_metadata(
            self.groups,
            num_reqs=requests,
            num_tokens=tokens,
            query_start_loc_gpu=starts,
            query_start_loc_cpu=host_starts,
            max_query_len=max(query_lens),
            seq_lens=self.seq_lens,
            seq_lens_cpu_upper_bound=self.seq_lens.clone(),
            max_seq_len=max(seq_lens),
            block_tables=[table[:requests] for table in self.tables],
            slot_mappings=slots,
            kv_cache_config=self.caches,
            positions=positions,
        )
        by_layer = attn_utils.build_slot_mappings_by_layer(slots, self.caches)
        with set_forward_context(self.metadata, self.config, tokens, slot_mapping=by_layer), torch.inference_mode():
            yield positions

    def forward(self, number, positions, hidden):
        layer = self.layers[number]
        given = {"positions": positions, "hidden_states": hidden}
        return layer(**{name: given.get(name) for name in inspect.signature(layer.forward).parameters})

    def _load_random_weights(self):
        torch.manual_seed(0)
        own = torch.Generator().manual_seed(1 + get_tp_group().rank_in_group)
        for layer in self.layers:
            for name, weight in layer.named_parameters():
                generator = own if any(part in name for part in SHARDED) and "indexer" not in name else None
                if "sink" in name:
                    weight.data.normal_(mean=3, generator=generator)
                elif weight.dim() == 2:
                    weight.data.normal_(std=weight.shape[1] ** -0.5, generator=generator)
            for module in layer.modules():
                module.cpu_linear = torch.nn.functional.linear  # in place of the CPU build's compiled GEMM
        for attention in self.attention:
            attention.process_weights_after_loading()
            if hasattr(attention.indexer, "index_kpool"):
                attention.indexer.process_weights_after_loading()
