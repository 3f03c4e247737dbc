"""The SGLang that the plugin was written for."""

from mla_dispatch.integrations.common.signatures import Known

TESTED_VERSION = "1.0.1"

KNOWN: Known = {
    "srt.plugins.hook_registry": {
        "HookRegistry.register": ("target hook hook_type source"),
    },
    "srt.model_executor.model_runner": {
        "ModelRunner.load_model": (""),
    },
    "srt.layers.attention.dsa_backend": {
        "_flashmla_kv_padded_heads": ("num_heads"),
        "DeepseekSparseAttnBackend.forward_extend": (
            "q k v layer forward_batch save_kv_cache q_rope k_rope topk_indices cos_sin_cache is_neox llama_4_scaling"
            " attn_sink asm_q8"
        ),
        "DeepseekSparseAttnBackend.forward_decode": (
            "q k v layer forward_batch save_kv_cache q_rope k_rope topk_indices cos_sin_cache is_neox llama_4_scaling"
            " attn_sink asm_q8"
        ),
        "DeepseekSparseAttnBackend.get_indexer_metadata": ("layer_id forward_batch"),
        "DeepseekSparseAttnBackend._build_topk_v2_plan": ("seqlens_expanded"),
        "DSAMetadata": (
            "real_page_table pooled_real_page_table cache_seqlens_int32 dsa_seqlens_expanded dsa_extend_seq_lens_list"
        ),
    },
    "srt.layers.attention.dsa.dsa_backend_kpool": {
        "DeepseekSparseAttnBackendKPoolMixin._build_kpool_paged_mqa_schedule_metadata": (""),
    },
    "srt.layers.attention.dsa.dsa_indexer": {
        "Indexer._get_topk_paged": ("forward_batch layer_id q_fp8 weights metadata"),
        "Indexer._get_topk_ragged": ("forward_batch layer_id q_fp8 weights metadata topk_result x"),
        "Indexer._get_index_k_read_buffer": ("pool layer_id"),
        "Indexer._choose_sampled_prefill_topk": (""),
    },
    "srt.layers.attention.dsa.dsa_indexer_kpool": {
        "IndexerKPool._get_topk_paged": ("forward_batch layer_id q_fp8 weights metadata"),
        "IndexerKPool._get_topk_ragged": ("forward_batch layer_id q_fp8 weights metadata kpool_extend_cache"),
        "IndexerKPool._get_topk_ragged_kpool_plan": ("forward_batch layer_id q_fp8 weights metadata"),
        "IndexerKPool._get_index_k_read_buffer": ("pool layer_id"),
        "IndexerKPool._full_topk_for_short_sequence": ("metadata device"),
    },
    "srt.layers.attention.dsa.kpool_fp8_index": {
        "build_kpool_topk_v2_plan": ("pool_lens"),
    },
    "srt.layers.attention.dsa.utils": {
        "resolve_num_sms": (""),
        "resolve_paged_mqa_logits_metadata_fn": (""),
    },
    "srt.layers.attention.deepseek_v4_backend": {
        "_create_flashmla_metadata": (""),
        "DeepseekV4AttnBackend._forward_attention": (
            "q k v layer forward_batch compress_ratio save_kv_cache attn_sink cos_sin_cache"
        ),
        "DeepseekV4AttnBackend._use_sparse_prefill": ("forward_batch num_qo_tokens"),
        "DSV4AttnMetadata": ("page_table seq_lens_casual swa_page_indices c4_sparse_page_indices sparse_page_indices"),
    },
    "srt.layers.attention.dsv4.indexer": {
        "C4IndexerBackendMixin.forward_c4_indexer": (
            "x q_lora c4_indexer forward_batch alt_streams enable_multi_stream q_lora_ready skip_compressor "
            "q_lora_quant"
        ),
        "C4IndexerBackendMixin._forward_prepare_normal": (
            "x q_lora c4_indexer positions forward_batch skip_compressor q_lora_quant"
        ),
        "C4IndexerBackendMixin._forward_prepare_multi_stream": (
            "x q_lora c4_indexer positions forward_batch alt_streams q_lora_ready"
        ),
    },
    "srt.layers.attention.dsv4.metadata": {
        "PagedIndexerMetadata": ("__post_init__ deep_gemm_metadata topk_metadata use_prefill_cuda_graph"),
    },
    "srt.models.deepseek_v4": {
        "MqaAttentionBase._kernel_num_heads": ("num_tokens"),
    },
    "kernels.ops.attention.flash_mla_sm120": {
        "_validate_flashinfer_sparse_mla_backend": (
            "model_arch device_sm_major kv_cache_dtype prefill_impl decode_impl"
        ),
    },
}
