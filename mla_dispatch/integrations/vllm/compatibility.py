"""Compares the installed vLLM with the one that the plugin was written for, by parsing its source.

Importing vLLM takes many seconds, loads its kernels, and may fail on the very machine that is being diagnosed.
"""

import ast
from collections.abc import Iterator
from importlib import metadata, util
from pathlib import Path
from typing import NamedTuple

TESTED_VERSION = "0.35.0"

# For each module, what the plugin calls or overrides. A function must have exactly these parameters,
# since a new one is a feature that we would ignore. A class must have at least these members.
KNOWN = {
    "v1.attention.backends.registry": {
        "register_backend": "backend class_path is_mamba",
        "AttentionBackendEnum": "CUSTOM is_overridden get_path",
    },
    "v1.attention.backend": {
        "max_decode_query_len": "vllm_config",
        "AttentionBackend": "is_mla is_sparse supports_block_size supports_device_cpu_query_lens_mismatch",
        "AttentionBackend.get_supported_kernel_block_sizes": "kv_cache_spec",
        "AttentionImplBase": "is_sparse supports_dense_mha_prefill",
        "AttentionCGSupport": "UNIFORM_BATCH NEVER",
        "AttentionMetadataBuilder.__init__": "kv_cache_spec layer_names vllm_config device",
        "AttentionMetadataBuilder.build": "common_prefix_len common_attn_metadata fast_build",
        "AttentionMetadataBuilder.get_cudagraph_support": "vllm_config kv_cache_spec",
        "CommonAttentionMetadata": (
            "query_start_loc_cpu seq_lens num_reqs num_actual_tokens max_seq_len block_table_tensor slot_mapping causal"
        ),
        "MLAAttentionImpl.forward_mqa": "q kv_c_and_k_pe_cache attn_metadata layer",
        "MLAAttentionImpl.do_kv_cache_update": (
            "kv_c_normed k_pe kv_cache slot_mapping kv_cache_dtype k_scale skip_scale"
        ),
    },
    "model_executor.custom_op": {"CustomOp.register_oot": "_decorated_op_cls name"},
    "model_executor.layers.attention.mla_attention": {
        "_canonicalize_sparse_mla_kv_cache_dtype": "attn_backend kv_cache_dtype",
    },
    "model_executor.layers.attention.attention": {"get_attention_context": "layer_name"},
    "model_executor.layers.sparse_attn_indexer": {
        "SparseAttnIndexer.__init__": (
            "k_cache quant_block_size scale_fmt topk_tokens head_dim max_model_len max_total_seq_len "
            "topk_indices_buffer skip_k_cache_insert use_fp4_cache compress_ratio candidate_blocks "
            "candidate_block_size candidate_write cache_layout skip_topk_buffer_clear"
        ),
        "SparseAttnIndexer.forward_cuda": "hidden_states q_quant k weights",
        "sparse_attn_indexer": (
            "hidden_states k_cache_prefix kv_cache q_quant q_scale k weights quant_block_size scale_fmt topk_tokens "
            "head_dim max_model_len total_seq_lens topk_indices_buffer skip_k_cache_insert use_pcp "
            "pcp_shard_decode_requests dense_mha_metadata_layer_name use_fp4_cache dcp_rank dcp_world_size "
            "cp_kv_cache_interleave_size skip_topk_buffer_clear candidate_blocks candidate_block_size "
            "candidate_write topk_backend logits_dtype dcp_direct_topk_max_rows"
        ),
    },
    "models.deepseek_v32.attention": {"DeepseekV32Attention": "_sparse_indexer_and_attn"},
    "compilation.breakable_cudagraph": {"eager_break_during_capture": "fn"},
}
SHOWN_MISMATCHES = 4


class Installed(NamedTuple):
    version: str
    mismatches: list[str]


def find_vllm() -> Installed | None:
    spec = util.find_spec("vllm")
    if spec is None or spec.origin is None:  # a folder named vllm is no installation
        return None
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        version = "(of unknown version)"
    found = list(_mismatches(Path(spec.origin).parent))
    if len(found) > SHOWN_MISMATCHES:
        found[SHOWN_MISMATCHES:] = [f"and {len(found) - SHOWN_MISMATCHES} more"]
    return Installed(version, found)


def _mismatches(root: Path) -> Iterator[str]:
    for module, symbols in KNOWN.items():
        try:
            tree = ast.parse(root.joinpath(*module.split(".")).with_suffix(".py").read_bytes())
        except (OSError, SyntaxError, ValueError):
            yield f"vllm.{module} is missing or unreadable"
            continue
        for symbol, names in symbols.items():
            if difference := _difference(tree, symbol, names.split()):
                yield f"vllm.{module}.{symbol} {difference}"


def _difference(tree: ast.Module, symbol: str, expected: list[str]) -> str | None:
    node: ast.AST | None = tree
    for name in symbol.split("."):
        node = _members(node).get(name)
    if isinstance(node, ast.FunctionDef):
        arguments = (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)
        actual = [argument.arg for argument in arguments if argument.arg not in ("self", "cls")]
    elif isinstance(node, ast.ClassDef):
        actual = [name for name in expected if name in _members(node)]
    else:
        return "is missing"
    changes = [f"lacks {name}" for name in expected if name not in actual]
    changes += [f"has a new parameter {name}" for name in actual if name not in expected]
    return None if actual == expected else ", ".join(changes) or "takes its parameters in another order"


def _members(node: ast.AST | None) -> dict[str, ast.AST]:
    members: dict[str, ast.AST] = {}
    for child in getattr(node, "body", ()):
        if isinstance(child, ast.FunctionDef | ast.ClassDef):
            members[child.name] = child
        elif isinstance(child, ast.Assign | ast.AnnAssign):
            targets = child.targets if isinstance(child, ast.Assign) else [child.target]
            members |= {target.id: child for target in targets if isinstance(target, ast.Name)}
    return members
