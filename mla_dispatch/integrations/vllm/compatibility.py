"""The vLLM that the plugin was written for."""

from mla_dispatch.integrations.common.signatures import Known

SWITCH = "MLA_DISPATCH_VLLM"
TESTED_VERSION = "0.35.0"
COMPRESSED_LAYER_STEP = "hidden_states index_q index_q_scale index_weights q kv positions out"

KNOWN: Known = {
    "engine.arg_utils": {"EngineArgs": "create_engine_config"},
    "v1.attention.selector": {"_cached_get_attn_backend": "backend attn_selector_config num_heads _run_kv_cache_dtype"},
    "v1.attention.ops.shardq": {
        "build_shardq_split": "common_attn_metadata vllm_config sequence_parallel",
        "ShardQSplit": "num_decode_tokens local_token_ids",
        "ShardQMetadata": "attn_metadata",
    },
    "model_executor.layers.attention.sparse_mla_attention": {
        "SparseMLACommonImpl": "supports_shardq forward_mha",
        "SparseMLACommonImpl.__init__": (
            "num_heads head_size scale num_kv_heads alibi_slopes sliding_window kv_cache_dtype logits_soft_cap "
            "attn_type kv_sharing_target_layer_name q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim "
            "qk_head_dim v_head_dim kv_b_proj indexer topk_indices_buffer index_group_builder q_pad_num_heads"
        ),
        "SharedTopkIndicesBuffer.init_topk_indices_buffer": "indexer topk_indices_buffer",
        "SparseMLACommonMetadataBuilder": "metadata_cls build determine_chunked_prefill_workspace_size",
    },
    "model_executor.models.registry": {"_ModelRegistry": "resolve_model_cls"},
    "v1.attention.backends.mla.compressor_utils": {
        "get_compressed_slot_mapping": (
            "num_tokens slot_mapping query_start_loc seq_lens block_table block_size compress_ratio out "
            "dcp_world_size cp_interleave"
        ),
    },
    "v1.attention.backends.mla.sparse_swa": {
        "DeepseekSparseSWAMetadata": "decode_swa_indices prefill_swa_indices num_decode_tokens num_prefill_tokens",
        "DeepseekSparseSWAMetadataBuilder.build_tile_scheduler": "num_decode_tokens",
    },
    "models.glm5next.nvidia.sparse_indexer": {
        "_kpool_compress_insert": "k gate_score ape kv_cache slot_mapping kpool head_dim round_scale",
        "SparseAttnIndexerKpool.__init__": (
            "k_cache quant_block_size scale_fmt topk_tokens head_dim max_pool_len max_total_seq_len "
            "topk_indices_buffer skip_k_cache_insert use_fp4_cache tail_cache"
        ),
        "SparseAttnIndexerKpool.forward_cuda": (
            "hidden_states q_quant k weights gate_score compress_ape index_kpool positions"
        ),
    },
    "models.glm5next.nvidia.ops.kpool_compress": {
        "kpool_seed_tail_cache": "tail_kv_cache key gate_score tslot kpool head_dim",
        "kpool_decode_update_and_maybe_write_cache_batched": (
            "kv_cache tail_kv_cache tail_slot_mapping key slot_score ape slot_mapping positions pool_size head_dim "
            "round_scale"
        ),
    },
    "models.deepseek_v4.nvidia.model": {"_select_dsv4_attn_cls": "vllm_config"},
    "models.deepseek_v41.nvidia.model": {"_select_dsv4_attn_cls": "vllm_config"},
    "models.deepseek_v4.attention": {
        "DeepseekV4Attention._sparse_indexer_and_attn": COMPRESSED_LAYER_STEP,
        "DeepseekV4Attention": "_get_indexer_cls swa_backend_cls",
        "DeepseekV4Indexer": "_get_attn_cls",
    },
    "models.deepseek_v41.attention": {
        "DeepseekV4Attention._sparse_indexer_and_attn": COMPRESSED_LAYER_STEP,
        "DeepseekV4Attention": "_indexer_cls swa_backend_cls",
        "DeepseekV4Indexer": "attn_cls",
        "_use_v41_mxfp8_kv_record": "",
    },
    "utils.deep_gemm": {"mqa_logits_use_mx_scales": ""},
    "v1.attention.backends.registry": {
        "register_backend": "backend class_path is_mamba",
        "AttentionBackendEnum": "CUSTOM is_overridden get_path",
    },
    "v1.attention.backend": {
        "max_decode_query_len": "vllm_config",
        "AttentionBackend": "is_mla is_sparse supports_block_size supports_sink supports_batch_invariance",
        "AttentionBackend.get_supported_kernel_block_sizes": "kv_cache_spec",
        "AttentionImplBase": "supports_dense_mha_prefill supports_dcp need_to_return_lse_for_decode",
        "AttentionCGSupport": "UNIFORM_BATCH NEVER",
        "AttentionMetadataBuilder.__init__": "kv_cache_spec layer_names vllm_config device",
        "AttentionMetadataBuilder.build": "common_prefix_len common_attn_metadata fast_build",
        "AttentionMetadataBuilder.get_cudagraph_support": "vllm_config kv_cache_spec",
        "AttentionMetadataBuilder.get_varlen_cudagraph_max_query_len": "vllm_config kv_cache_spec",
        "CommonAttentionMetadata": (
            "query_start_loc query_start_loc_cpu seq_lens seq_lens_cpu_upper_bound num_reqs num_actual_tokens "
            "max_seq_len block_table_tensor slot_mapping causal"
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
        "should_skip_indexer_scoring": "mla_metadata cudagraph_runtime_mode",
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
    "models.deepseek_v32.common.kernels": {
        "fused_q": (
            "positions q_pe q_pe_cos_sin_cache index_q index_q_cos_sin_cache ql_nope q_scale index_weights "
            "index_weights_softmax_scale index_weights_head_scale has_indexer index_rope_interleave quantize_mqa"
        ),
    },
    "_custom_ops": {
        "cp_gather_and_upconvert_fp8_kv_cache": (
            "src_cache dst block_table workspace_starts batch_size seq_starts host_cache host_row_ids device_row_ids"
        ),
        "concat_mla_q": "ql_nope q_pe q_out",
    },
    "compilation.breakable_cudagraph": {"eager_break_during_capture": "fn"},
}
