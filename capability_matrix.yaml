# Which kernel runs where. `kernels` says what each one takes and needs. `architectures` has a list for each GPU and op,
# in which the first kernel that fits wins. docs/matrix.md describes the format.
version: 2

cache_formats:
  aliases:
    fp8: fp8_ds_mla
    fp8_e4m3: fp8_ds_mla
    fp8_e4m3fn: fp8_ds_mla
    float8_e4m3fn: fp8_ds_mla
    fp8_ds_mla: fp8_ds_mla
    fp8_v4: fp8_v4
    bf16: bf16
    bfloat16: bf16
  index_aliases:
    auto: fp8
    fp8: fp8
    fp8_e4m3: fp8
    fp8_e4m3fn: fp8
    float8_e4m3fn: fp8
    fp4: fp4
    mxfp4: fp4
  refused:
    fp8_e5m2: no sparse MLA kernel reads e5m2; use fp8, which is e4m3
    float8_e5m2: no sparse MLA kernel reads fp8_e5m2; use fp8, which is e4m3
  auto: bf16
  auto_by_sm: {120: fp8_ds_mla, 121: fp8_ds_mla}

known_bad:
  - distribution: sgl-deep-gemm
    versions: ==0.1.5.post3
    torch: ==2.11.*
    reason: it was built for another torch, and its first call fails an assertion about a tensor's dimensions
  - distribution: sgl-deep-gemm
    versions: ==0.1.3
    torch: ">=2.13.dev0"
    reason: it was built for an older torch, and its first call fails an assertion inside this one

kernels:
  write:
    - id: triton-write
      code: triton.write
      takes:
        cache_format: [fp8_ds_mla, fp8_v4, bf16]
        index_format: [fp8, fp4]
        kv_lora_rank: [448, 512]
        rope_dim: [0, 64]
        index_dim: [128]
      features: [deterministic, strided_pages, padded_rows, other_page_size, groups]
      needs: &triton
        install: # the release that each torch asks for
          - {torch: ==2.11.*, command: pip install triton==3.6.0}
          - {torch: ">=2.12.1,<2.14", command: pip install triton==3.7.1}
          - {torch: ==2.14.*, command: pip install triton==3.8.0}
          - {torch: ">=2.15,<2.17", command: pip install triton==3.9.0}
      cudagraph: true
      checked: &everywhere
        {80: compiled, 86: compiled, 89: compiled, 90: ran, 100: compiled, 103: compiled, 120: compiled, 121: compiled}
      why: One launch quantizes and writes both caches.

    - id: torch-write
      code: torch.write
      takes:
        cache_format: [fp8_ds_mla, fp8_v4, bf16]
        index_format: [fp8, fp4]
      features: [deterministic, strided_pages, padded_rows, other_page_size, groups]
      cudagraph: true
      checked: {90: ran}
      why: The last resort. Runs anywhere, at any geometry.

  scores:
    - id: deepgemm-sm90
      code: deepgemm.scores
      takes: &deepgemm-fp8
        index_format: [fp8]
        index_dim: [128]
        index_heads: {max: 64}
        index_page_size: [64]
      features: &mqa [deterministic, strided_pages, visibility, device_map]
      needs:
        features: [sm90_fp8_paged_mqa]
        nvcc: "12.3"
        # SGLang's wheels link CUDA 13 and one range of torch. 0.1.3 pins a tvm-ffi that FlashInfer 0.7 refuses.
        install: &deepgemm
          - {torch: ==2.11.*, cuda: ==13.*, unless: [flashinfer-python>=0.7], command: pip install sgl-deep-gemm==0.1.3}
          - &deepgemm-with-sm120 {torch: ">=2.13,<2.15", cuda: ==13.*, command: pip install sgl-deep-gemm==0.1.5.post3}
      cudagraph: true
      checked: {90: ran}
      why: Level with ours on long prompts. In decode ours is preferred, since it has no schedule to build.

    - id: deepgemm-sm100
      code: deepgemm.scores
      takes: *deepgemm-fp8
      features: [deterministic, strided_pages, visibility, device_map, by_shape]
      needs:
        # Newer builds read only ue8m0 key scales here, and would misread our fp32 ones.
        features: [sm100_fp8_paged_mqa, fp32_key_scales_on_sm100]
        nvcc: "12.9"
        install: *deepgemm
      cudagraph: true
      checked: {100: contract, 103: contract}
      why: What engines run on this GPU. We have not timed it against ours.

    - id: deepgemm-sm120
      code: deepgemm.scores
      takes: *deepgemm-fp8
      features: *mqa
      needs:
        features: [sm120_fp8_paged_mqa]
        nvcc: "12.9"
        install: [*deepgemm-with-sm120]
      cudagraph: true
      checked: {120: contract, 121: contract}
      why: What engines run on this GPU, in the builds that have its kernels. We have not timed it against ours.

    - id: deepgemm-fp4-sm100
      code: deepgemm.scores
      takes: {<<: *deepgemm-fp8, index_format: [fp4], index_page_size: [32, 64]}
      features: [deterministic, strided_pages, visibility, device_map, by_shape]
      needs:
        # A build without logits_dtype sums in bf16 here.
        symbols: {fp8_fp4_paged_mqa_logits: [logits_dtype]}
        features: [sm100_fp4_paged_mqa]
        nvcc: "12.9"
        install: *deepgemm
      cudagraph: true
      checked: {100: contract, 103: contract}
      tolerance: 0.25
      why: The only reader of an FP4 indexer cache. It takes the query in FP4 too.

    - id: deepgemm-fp4-sm120
      code: deepgemm.scores
      takes: {<<: *deepgemm-fp8, index_format: [fp4]}
      features: *mqa
      needs:
        symbols: {fp8_fp4_paged_mqa_logits: []}
        features: [sm120_fp4_paged_mqa]
        nvcc: "12.9"
        install: [*deepgemm-with-sm120]
      cudagraph: true
      checked: {120: contract, 121: contract}
      tolerance: 0.25
      why: The only reader of an FP4 indexer cache. It takes the query in FP4 too.

    - id: flashinfer-scores-sm100
      code: flashinfer.scores_sm100
      takes: {<<: *deepgemm-fp8, index_page_size: [32, 64, 128]}
      features: [strided_pages, visibility, device_map, by_shape]
      needs:
        symbols: {fp8_paged_mqa_logits: [output_dtype, schedule_meta, out]}
        since: "0.7"
        cuda: "12.9"
        install: &flashinfer-07
          - &newest-flashinfer
            torch: ">=2.12"
            cuda: ">=13"
            unless: [flashinfer-cubin, flashinfer-jit-cache, sgl-deep-gemm==0.1.3]
            command: pip install "flashinfer-python>=0.7.6"
      cudagraph: true
      checked: {100: contract, 103: contract}
      why: Reads fp32 key scales, which the newest DeepGEMM does not here. We have not timed it against ours.

    - id: flashinfer-scores-sm120
      code: flashinfer.scores_sm120
      takes: *deepgemm-fp8
      features: [strided_pages, visibility, device_map]
      needs:
        symbols: {sm120_paged_mqa_logits.fp8_paged_mqa_logits: [context_lens, schedule_meta, max_context_len]}
        since: "0.7"
        cuda: "12.8"
        nvcc: "12.8"
        install: []
      cudagraph: true
      checked: {120: contract}
      why: DeepGEMM's design, without DeepGEMM. FlashInfer marks it experimental, so ours comes first.

    - id: cuda-scores
      code: cuda.scores
      takes: &paged_indexer
        index_format: [fp8]
        index_dim: [128]
        index_heads: {max: 64}
        index_page_size: {multiple_of: 16}
      features: [deterministic, strided_pages, batch_invariant, visibility, device_map, selects]
      needs: &nvrtc
        cuda: "12.8"
        cuda_by_sm: {103: "12.9", 121: "12.9"}
        install:
          - {cuda: ==12.*, command: 'pip install "cuda-bindings>=12.8,<13"'}
          - {cuda: ==13.*, command: 'pip install "cuda-bindings>=13,<14"'}
      cudagraph: true
      checked: {90: ran}
      why: >-
        One launch on wgmma that quantizes the query, splits the work by the real lengths, and reads a request's
        keys once for up to four tokens.

    - id: cuda-scores-mma
      code: cuda.scores_mma
      takes: *paged_indexer
      features: [deterministic, strided_pages, batch_invariant, visibility, device_map]
      needs: *nvrtc
      cudagraph: true
      checked: {80: compiled, 86: compiled, 89: compiled, 120: compiled, 121: compiled}
      why: >-
        The same launch on mma.sync, with the query in registers: in e4m3 on SM89 and SM12x, and in fp16 elsewhere.
        The source for those GPUs ran on an SM90.

    - id: triton-scores
      code: triton.scores
      takes:
        index_format: [fp8]
        index_dim: [128]
      features: [deterministic, strided_pages, batch_invariant, visibility, device_map]
      needs: *triton
      cudagraph: true
      checked: *everywhere
      why: FP8 paged MQA that quantizes the query itself, and reads a request's keys once for all its tokens.

    - id: triton-candidate-scores
      code: triton.candidate_scores
      takes:
        batch: [candidates]
        index_format: [fp8]
        index_dim: [128]
        index_heads: {max: 128}
      features: [deterministic, strided_pages, batch_invariant, visibility, device_map, candidates]
      needs: *triton
      cudagraph: true
      checked: *everywhere
      why: Gathers only each token's candidate blocks, so its time does not grow with the context.

    - id: torch-scores
      code: torch.scores
      takes:
        index_format: [fp8]
      features: [deterministic, strided_pages, batch_invariant, visibility, candidates]
      cudagraph: false
      checked: {90: ran}
      why: >-
        The last resort. It scores the whole width of the block table through large temporaries,
        which a graph would keep for good.

  top_k:
    - id: cuda-top-k
      code: cuda.top_k
      takes:
        topk: {max: 4096}
        candidate_blocks: {max: 4096}
      features: [deterministic, batch_invariant, visibility, groups, forced, positions, short_rows]
      needs: *nvrtc
      cudagraph: true
      checked: {80: compiled, 86: compiled, 89: compiled, 90: ran, 100: compiled, 103: compiled, 120: compiled, 121: compiled}
      why: >-
        Exact, in one launch that reads a row once. Up to 16 blocks share a long row.
        The source for other GPUs ran on an SM90.

    - id: triton-top-k
      code: triton.top_k
      features: [deterministic, batch_invariant, visibility, forced, groups, positions]
      needs: *triton
      cudagraph: true
      checked: *everywhere
      why: The portable exact radix select, fused with the page lookup.

    - id: torch-top-k
      code: torch.top_k
      features: [deterministic, batch_invariant, visibility, forced, groups, positions]
      cudagraph: true
      checked: {90: ran}
      why: The last resort. Runs anywhere.

  attend:
    - id: flashinfer-sm120
      code: flashinfer.packed_decode
      takes:
        cache_format: [fp8_ds_mla]
        kv_lora_rank: [512]
        rope_dim: [64]
        topk: {max: 2048}
        page_size: {multiple_of: 64}
      # Not deterministic: its autotuner chooses the splits.
      features: [arbitrary_scales, padded_rows, sinks, narrow_slots, split_query, by_shape]
      needs: &flashinfer-sm120
        symbols:
          mla.trtllm_batch_decode_with_kv_cache_mla: [sparse_mla_top_k, kv_scale_format]
        since: 0.6.14
        cuda: "12.8"
        cuda_by_sm: {121: "12.9"}
        nvcc: "12.8"
        # 0.7 cannot stand beside the DeepGEMM for torch 2.11.
        install: &flashinfer
          - cuda: ==12.* # or it would bring the cuda-bindings of CUDA 13
            unless: [flashinfer-cubin, flashinfer-jit-cache, flashinfer-python>=0.6.14]
            command: pip install "flashinfer-python>=0.6.14,<0.7" "cuda-python<13"
          - *newest-flashinfer
          - cuda: ">=13"
            unless: [flashinfer-cubin, flashinfer-jit-cache]
            command: pip install "flashinfer-python>=0.6.14,<0.7"
      cudagraph: true
      checked: {120: contract, 121: contract}
      tolerance: 0.08
      why: Written for this GPU, and what engines run on it. It rounds the query and the probabilities to e4m3.

    - id: flashinfer-wider-sm120
      code: flashinfer.packed_decode
      takes: {cache_format: [fp8_ds_mla], kv_lora_rank: [512], rope_dim: [0, 64]}
      features: [arbitrary_scales, padded_rows, other_page_size, sinks, narrow_slots, split_query, by_shape]
      needs: {<<: *flashinfer-sm120, features: [zero_row], since: "0.7", install: *flashinfer-07}
      cudagraph: true
      checked: {120: contract, 121: contract}
      tolerance: 0.08
      why: The same family at any width and page size. It rounds the query and the probabilities to e4m3.

    - id: flashinfer-v4-sm120
      code: flashinfer.packed_v4
      takes: {cache_format: [fp8_v4], value_dim: [512]}
      features: [strided_pages, other_page_size, other_value_dim, sinks, window, narrow_slots, split_query, by_shape]
      needs:
        <<: *flashinfer-sm120
        symbols: {mla.trtllm_batch_decode_sparse_mla_dsv4: [sinks, swa_topk_lens, extra_sparse_indices, backend]}
        features: [zero_row]
        since: "0.7"
        install: *flashinfer-07
      cudagraph: true
      checked: {120: contract, 121: contract}
      tolerance: 0.08
      why: What engines run for DeepSeek-V4 on this GPU. It rounds the query and the probabilities to e4m3.

    - id: flashinfer-v4-sm100
      code: flashinfer.trtllm_v4
      takes: {cache_format: [bf16], kv_lora_rank: [448], rope_dim: [64], value_dim: [512], window: {max: 128}}
      features: [other_page_size, other_value_dim, sinks, window, narrow_slots, split_query]
      needs:
        symbols: {mla.trtllm_batch_decode_sparse_mla_dsv4: [sinks, sparse_topk_lens, seq_lens, backend]}
        cuda: "12.9"
        nvcc: "12.8"
        install: *flashinfer-07
      cudagraph: true
      checked: {100: contract, 103: contract}
      why: The one vendor kernel that reads two bf16 pools in place. We have not timed it against ours.

    - id: flashinfer-sm100
      code: flashinfer.trtllm_decode
      takes:
        cache_format: [bf16] # its other format is per-tensor fp8; 656-byte rows raise
        kv_lora_rank: [512]
        rope_dim: [64]
        page_size: {multiple_of: 32}
      # Not deterministic: closed source, and we cannot run it.
      features: [arbitrary_scales, padded_rows, sinks, narrow_slots, split_query]
      needs:
        symbols:
          mla.trtllm_batch_decode_with_kv_cache_mla: [sparse_mla_top_k, backend, return_lse]
        cuda: "12.9"
        nvcc: "12.8"
        install: *flashinfer
      cudagraph: true
      checked: {100: contract, 103: contract}
      why: trtllm-gen has tiles for few heads, so tensor-parallel ranks do not pay for 64.

    - &flashmla-fp8
      id: flashmla-fp8-sm100
      code: flashmla.sparse_decode
      takes:
        cache_format: [fp8_ds_mla]
        kv_lora_rank: [512]
        rope_dim: [64]
      # No arbitrary scales: SM100 keeps only a scale's exponent, and SM90 rounds it to bf16, which costs more than 5e-3.
      features: [deterministic, padded_rows, other_page_size, narrow_slots, split_query, sinks]
      needs: &flashmla-decode
        symbols: {flash_mla_with_kvcache: [indices, is_fp8_kvcache]}
        features: [FlashMLASchedMeta, v3.2_kernels]
        install: &flashmla # its dependencies would replace torch
          - {torch: "<2.15", cuda: ==13.*, command: pip install --no-deps sgl-flash-mla==1.0.0}
      cudagraph: true
      checked: {100: contract, 103: contract}
      why: Uses this GPU's own tensor cores, and pads to 64 heads. We have not timed it against ours.

    - &flashmla-bf16
      id: flashmla-bf16-sm100
      code: flashmla.sparse_prefill
      takes:
        cache_format: [bf16]
        kv_lora_rank: [448, 512]
        rope_dim: [0, 64]
        value_dim: [512]
      features: [deterministic, arbitrary_scales, padded_rows, other_page_size, other_value_dim, sinks, narrow_slots,
                 split_query]
      needs:
        symbols: {flash_mla_sparse_fwd: [indices, sm_scale]}
        features: [FlashMLASchedMeta, v3.2_kernels]
        install: *flashmla
      cudagraph: true
      checked: {100: contract, 103: contract}
      why: Uses this GPU's own tensor cores, and pads to 64 heads. We have not timed it against ours.

    - &flashmla-v4
      <<: *flashmla-fp8
      id: flashmla-v4-sm100
      takes: {cache_format: [fp8_v4], value_dim: [512]}
      # No strided pages: here their stride must be a multiple of 576 bytes, as ours is.
      features: [deterministic, other_page_size, other_value_dim, sinks, window, narrow_slots, split_query]
      needs: {<<: *flashmla-decode, symbols: {flash_mla_with_kvcache: [attn_sink, extra_k_cache, extra_topk_length]}}

    - <<: *flashmla-v4
      id: flashmla-v4-sm90
      features: [deterministic, strided_pages, other_page_size, other_value_dim, sinks, window, narrow_slots, split_query]
      checked: {90: ran}
      why: What engines run for DeepSeek-V4 on this GPU. It pads to 64 heads.

    - <<: *flashmla-fp8
      id: flashmla-fp8-sm90
      checked: {90: ran}
      why: What engines run for DeepSeek-V3.2 on this GPU. Ours is faster, by a tenth on large batches with 128 heads.

    - <<: *flashmla-bf16
      id: flashmla-bf16-sm90
      checked: {90: ran}
      why: Level with ours, or a little ahead, on prompts with many heads. It never splits a row, so a few tokens leave most SMs idle.

    - id: cuda-attend-wide
      code: cuda.attend_wide
      takes:
        cache_format: [fp8_ds_mla, fp8_v4, bf16]
        kv_lora_rank: [448, 512]
        rope_dim: [0, 64]
        value_dim: [512]
      features:
        [deterministic, strided_pages, padded_rows, batch_invariant, other_page_size,
         other_value_dim, sinks, window, split_query, narrow_slots]
      needs: *nvrtc
      cudagraph: true
      checked: {90: ran}
      why: 64 heads a block on wgmma. It dequantizes to bf16, which is exact only under power-of-two scales.

    - id: cuda-attend-slim
      code: cuda.attend_slim
      takes:
        cache_format: [fp8_ds_mla, fp8_v4, bf16]
        kv_lora_rank: [448, 512]
        rope_dim: [0, 64]
        value_dim: [512]
      features:
        [deterministic, arbitrary_scales, strided_pages, padded_rows, batch_invariant, other_page_size,
         other_value_dim, sinks, window, split_query, narrow_slots]
      needs: *nvrtc
      cudagraph: true
      checked: {90: ran}
      why: 8, 16 or 32 heads a block, with the keys as the product's rows, so tensor-parallel ranks do not pay for 64.

    - id: cuda-attend
      code: cuda.attend
      takes:
        cache_format: [fp8_ds_mla, fp8_v4, bf16]
        kv_lora_rank: [448, 512]
        rope_dim: [0, 64]
        value_dim: [512]
      features: [deterministic, arbitrary_scales, strided_pages, padded_rows, batch_invariant, other_page_size,
                 other_value_dim, sinks, window, narrow_slots, split_query]
      needs: *nvrtc
      cudagraph: true
      checked: {80: compiled, 86: compiled, 89: compiled, 90: ran, 100: compiled, 103: compiled, 120: compiled,
                121: compiled}
      why: >-
        Works in groups of 8 or 16 heads, so tensor-parallel ranks do not pay for 64.
        The source for other GPUs ran on an SM90.

    - id: triton-attend
      formerly: [triton-attend-bf16]
      code: triton.attend
      takes:
        cache_format: [fp8_ds_mla, fp8_v4, bf16]
        kv_lora_rank: [448, 512]
        rope_dim: [0, 64]
        value_dim: [512]
      features: [deterministic, arbitrary_scales, strided_pages, padded_rows, batch_invariant, other_page_size,
                 other_value_dim, sinks, window, narrow_slots, split_query]
      needs: *triton
      cudagraph: true
      checked: *everywhere
      why: The portable split-row attention. Reads every cache format in place.

    - id: torch-attend
      code: torch.attend
      takes:
        cache_format: [fp8_ds_mla, fp8_v4, bf16]
      features: [deterministic, arbitrary_scales, strided_pages, padded_rows, batch_invariant, other_page_size,
                 other_value_dim, sinks, window, narrow_slots]
      cudagraph: true
      checked: {90: ran}
      why: The last resort. Runs anywhere, at any geometry.

architectures:
  sm80: &sm80
    write: [triton-write, torch-write]
    scores: [cuda-scores-mma, triton-scores, triton-candidate-scores, torch-scores]
    top_k: [cuda-top-k, triton-top-k, torch-top-k]
    attend: [cuda-attend, triton-attend, torch-attend]
  sm86: *sm80
  sm89: *sm80

  sm90:
    write: [triton-write, torch-write]
    scores:
      - cuda-scores
      - {kernel: triton-scores, when: {batch: [speculative]}}
      - deepgemm-sm90
      - triton-scores
      - triton-candidate-scores
      - torch-scores
    top_k: [cuda-top-k, triton-top-k, torch-top-k]
    attend:
      - {kernel: flashmla-bf16-sm90, when: {num_heads: {min: 64}, tokens: {min: 512}}}
      - {kernel: cuda-attend-wide, when: {num_heads: {min: 65}, tokens: {min: 5}}}
      - {kernel: cuda-attend-wide, when: {cache_format: [bf16], num_heads: {min: 65}, tokens: {min: 3}}}
      - {kernel: cuda-attend-wide, when: {num_heads: {min: 33}, tokens: {min: 9}}}
      - {kernel: cuda-attend-wide, when: {cache_format: [bf16], num_heads: {min: 33}, tokens: {min: 6}}}
      - {kernel: cuda-attend-wide, when: {cache_format: [bf16], num_heads: {min: 17}, tokens: {min: 25}}}
      - {kernel: cuda-attend-wide, when: {cache_format: [fp8_v4], num_heads: {min: 17}, tokens: {min: 100}}}
      - {kernel: cuda-attend-wide, when: {batch_invariant: [true], num_heads: {min: 33}}}
      - cuda-attend-slim
      - cuda-attend
      - {kernel: triton-attend, when: {num_heads: {max: 32}, tokens: {max: 8}}}
      - {kernel: triton-attend, when: {cache_format: [bf16], num_heads: {max: 16}}}
      - {kernel: triton-attend, when: {tokens: {max: 1}}}
      - flashmla-fp8-sm90
      - flashmla-v4-sm90
      - flashmla-bf16-sm90
      - cuda-attend-wide
      - triton-attend
      - torch-attend

  sm100: &sm100
    write: [triton-write, torch-write]
    scores:
      - deepgemm-sm100
      - deepgemm-fp4-sm100
      - {kernel: flashinfer-scores-sm100, when: {batch: [decode]}} # it reads a request's keys again for each token
      - triton-scores
      - flashinfer-scores-sm100
      - triton-candidate-scores
      - torch-scores
    top_k: [cuda-top-k, triton-top-k, torch-top-k]
    attend: # not timed here: the order follows the engines', and FlashMLA's cost of padding on SM90
      - {kernel: flashmla-bf16-sm100, when: {num_heads: {min: 17}, tokens: {min: 128}}}
      - flashinfer-sm100
      - flashinfer-v4-sm100
      - {kernel: flashmla-v4-sm100, when: {num_heads: {min: 17}}}
      - {kernel: flashmla-fp8-sm100, when: {num_heads: {min: 17}}}
      - {kernel: flashmla-bf16-sm100, when: {num_heads: {min: 17}}}
      - cuda-attend
      - flashmla-fp8-sm100
      - flashmla-v4-sm100
      - flashmla-bf16-sm100
      - triton-attend
      - torch-attend
  sm103: *sm100

  sm120: &sm120
    write: [triton-write, torch-write]
    scores: [deepgemm-sm120, deepgemm-fp4-sm120, cuda-scores-mma, flashinfer-scores-sm120, triton-scores,
             triton-candidate-scores, torch-scores]
    top_k: [cuda-top-k, triton-top-k, torch-top-k]
    attend: [flashinfer-sm120, flashinfer-wider-sm120, flashinfer-v4-sm120, cuda-attend, triton-attend, torch-attend]
  sm121: *sm120

  sm80+: &portable # any GPU from SM80 on that has no lists of its own
    write: [triton-write, torch-write]
    scores: [triton-scores, triton-candidate-scores, torch-scores]
    top_k: [triton-top-k, torch-top-k]
    attend: [triton-attend, torch-attend]

  other:
    write: [torch-write]
    scores: [torch-scores]
    top_k: [torch-top-k]
    attend: [torch-attend]

  cpu: *portable # Triton only when it is forced, under TRITON_INTERPRET=1
