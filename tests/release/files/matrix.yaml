# Which kernel runs where. Per op, the first rule that passes wins. docs/matrix.md describes the format.
version: 1

cache_formats:
  aliases:
    fp8: fp8_ds_mla
    fp8_e4m3: fp8_ds_mla
    fp8_e4m3fn: fp8_ds_mla
    float8_e4m3fn: fp8_ds_mla
    fp8_ds_mla: fp8_ds_mla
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
    fix: pip install sgl-deep-gemm==0.1.3

ops:
  write:
    - id: triton-write
      kernel: triton.write
      sm: [90, 100, 103, 120, 121]
      portable: true
      min_sm: 80
      cpu: interpreter
      needs: {install: pip install triton}
      when:
        kv_lora_rank: {in: [512]}
        rope_dim: {in: [0, 64]}
        index_dim: {in: [128]}
      cudagraph: true
      checked: {90: ran, 100: compiled, 103: compiled, 120: compiled, 121: compiled}
      why: One launch quantizes and writes both caches.

    - id: torch-write
      kernel: torch.write
      sm: [90, 100, 103, 120, 121]
      portable: true
      cpu: always
      cudagraph: true
      checked: {90: ran}
      why: The last resort. Runs anywhere, at any geometry.

  scores:
    - id: deepgemm-sm90
      kernel: deepgemm.scores
      sm: [90]
      needs:
        features: [sm90_fp8_paged_mqa]
        nvcc: "12.3"
        install: pip install sgl-deep-gemm==0.1.3
      when: &deepgemm-fp8
        index_format: {in: [fp8]}
        index_dim: {in: [128]}
        index_heads: {max: 64}
        page_size: {in: [64]}
      fastest_when:
        - {batch: {in: [ragged]}, tokens: {min: 1024}}
      cudagraph: true
      checked: {90: ran}
      why: Level with ours on long prompts. In decode ours is preferred, since it has no schedule to build.

    - id: deepgemm-sm100
      kernel: deepgemm.scores
      sm: [100, 103]
      needs:
        # Newer builds read only ue8m0 key scales here, and would misread our fp32 ones.
        features: [sm100_fp8_paged_mqa, fp32_key_scales_on_sm100]
        nvcc: "12.9"
        install: pip install sgl-deep-gemm==0.1.3
      when: *deepgemm-fp8
      cudagraph: true
      checked: {100: contract, 103: contract}
      why: What engines run on this GPU. We have not timed it against ours.

    - id: deepgemm-sm120
      kernel: deepgemm.scores
      sm: [120, 121]
      needs:
        features: [sm120_fp8_paged_mqa]
        nvcc: "12.9"
        install: &deepgemm-for-sm120 pip install --upgrade "sgl-deep-gemm>=0.1.5"
      when: *deepgemm-fp8
      cudagraph: true
      checked: {120: contract, 121: contract}
      why: What engines run on this GPU, in the builds that have its kernels. We have not timed it against ours.

    - id: deepgemm-fp4-sm100
      kernel: deepgemm.scores
      sm: [100, 103]
      needs:
        # A build without logits_dtype sums in bf16 here.
        symbols: {fp8_fp4_paged_mqa_logits: [logits_dtype]}
        features: [sm100_fp4_paged_mqa]
        nvcc: "12.9"
        install: pip install sgl-deep-gemm==0.1.3
      when:
        index_format: {in: [fp4]}
        index_dim: {in: [128]}
        index_heads: {max: 64}
        page_size: {in: [32, 64]}
      cudagraph: true
      checked: {100: contract, 103: contract}
      tolerance: 0.25
      why: The only reader of an FP4 indexer cache. It takes the query in FP4 too.

    - id: deepgemm-fp4-sm120
      kernel: deepgemm.scores
      sm: [120, 121]
      needs:
        symbols: {fp8_fp4_paged_mqa_logits: []}
        features: [sm120_fp4_paged_mqa]
        nvcc: "12.9"
        install: *deepgemm-for-sm120
      when:
        index_format: {in: [fp4]}
        index_dim: {in: [128]}
        index_heads: {max: 64}
        page_size: {in: [64]}
      cudagraph: true
      checked: {120: contract, 121: contract}
      tolerance: 0.25
      why: The only reader of an FP4 indexer cache. It takes the query in FP4 too.

    - id: cuda-scores
      kernel: cuda.scores
      sm: [90]
      needs: {cuda: "12.9", install: pip install cuda-bindings}
      when:
        index_format: {in: [fp8]}
        index_dim: {in: [128]}
        index_heads: {max: 64}
        page_size: {multiple_of: 16}
      cudagraph: true
      checked: {90: ran}
      why: >-
        One launch on wgmma that quantizes the query, splits the work by the real lengths, and reads a request's
        keys once for up to four tokens.

    - id: triton-scores
      kernel: triton.scores
      sm: [90, 100, 103, 120, 121]
      portable: true
      min_sm: 80
      cpu: interpreter
      needs: {install: pip install triton}
      when:
        index_format: {in: [fp8]}
        index_dim: {in: [128]}
      fastest_when: # elsewhere it yields to a vendor's kernel, even one outside its own best range
        - {batch: {in: [speculative]}}
      cudagraph: true
      checked: {90: ran, 100: compiled, 103: compiled, 120: compiled, 121: compiled}
      why: FP8 paged MQA that quantizes the query itself, and reads a request's keys once for all its tokens.

    - id: torch-scores
      kernel: torch.scores
      sm: [90, 100, 103, 120, 121]
      portable: true
      cpu: always
      when:
        index_format: {in: [fp8]}
      cudagraph: false
      checked: {90: ran}
      why: >-
        The last resort. It scores the whole width of the block table through large temporaries,
        which a graph would keep for good.

  top_k:
    - id: cuda-top-k
      kernel: cuda.top_k
      sm: [90, 100, 103, 120, 121]
      needs: {cuda: "12.9", install: pip install cuda-bindings}
      when:
        topk: {max: 4096}
      cudagraph: true
      checked: {90: ran, 100: compiled, 103: compiled, 120: compiled, 121: compiled}
      why: An exact radix select that spreads one row over a thread-block cluster, in one launch.

    - id: triton-top-k
      kernel: triton.top_k
      sm: [90, 100, 103, 120, 121]
      portable: true
      min_sm: 80
      cpu: interpreter
      needs: {install: pip install triton}
      cudagraph: true
      checked: {90: ran, 100: compiled, 103: compiled, 120: compiled, 121: compiled}
      why: The portable exact radix select, fused with the page lookup.

    - id: torch-top-k
      kernel: torch.top_k
      sm: [90, 100, 103, 120, 121]
      portable: true
      cpu: always
      cudagraph: true
      checked: {90: ran}
      why: The last resort. Runs anywhere.

  attend:
    - id: flashinfer-sm120
      kernel: flashinfer.packed_decode
      sm: [120, 121]
      needs:
        symbols:
          mla.trtllm_batch_decode_with_kv_cache_mla: [sparse_mla_top_k, kv_scale_format]
        since: 0.6.14
        cuda: "12.9"
        install: pip install --upgrade "flashinfer-python>=0.6.14"
      when:
        cache_format: {in: [fp8_ds_mla]}
        kv_lora_rank: {in: [512]}
        rope_dim: {in: [64]}
        topk: {max: 2048}
        page_size: {multiple_of: 64}
        strided_pages: {in: [false]}
        deterministic: {in: [false]} # its autotuner chooses the splits
      cudagraph: true
      checked: {120: contract, 121: contract}
      tolerance: 0.08
      why: Written for this GPU, and what engines run on it. It rounds the query and the probabilities to e4m3.

    - id: flashinfer-sm100
      kernel: flashinfer.trtllm_decode
      sm: [100, 103]
      needs:
        symbols:
          mla.trtllm_batch_decode_with_kv_cache_mla: [sparse_mla_top_k, backend, return_lse]
        cuda: "12.9"
        install: pip install --upgrade "flashinfer-python>=0.6.14"
      when:
        cache_format: {in: [bf16]} # its other format is per-tensor fp8; 656-byte rows raise
        kv_lora_rank: {in: [512]}
        rope_dim: {in: [64]}
        page_size: {multiple_of: 32}
        strided_pages: {in: [false]}
        deterministic: {in: [false]} # closed source, and we cannot run it
      cudagraph: true
      checked: {100: contract, 103: contract}
      why: trtllm-gen has tiles for few heads, so tensor-parallel ranks do not pay for 64.

    - id: flashmla-fp8-sm100
      kernel: flashmla.sparse_decode
      sm: [100, 103]
      needs: &flashmla-decode
        symbols: {flash_mla_with_kvcache: [indices, is_fp8_kvcache]}
        features: [FlashMLASchedMeta, v3.2_kernels]
        install: pip install --no-deps sgl-flash-mla==1.0.0
      when: &flashmla-fp8
        cache_format: {in: [fp8_ds_mla]}
        kv_lora_rank: {in: [512]}
        rope_dim: {in: [64]}
        # SM100 keeps only a scale's exponent. SM90 rounds it to bf16, which costs more than our 5e-3.
        scales: {in: [pow2]}
        strided_pages: {in: [false]}
      cudagraph: true
      checked: {100: contract, 103: contract}
      why: Uses this GPU's own tensor cores, which our kernels do not. We have not timed it against ours.

    - id: flashmla-bf16-sm100
      kernel: flashmla.sparse_prefill
      sm: [100, 103]
      needs: &flashmla-prefill
        symbols: {flash_mla_sparse_fwd: [indices, sm_scale]}
        features: [FlashMLASchedMeta, v3.2_kernels]
        install: pip install --no-deps sgl-flash-mla==1.0.0
      when: &flashmla-bf16
        cache_format: {in: [bf16]}
        kv_lora_rank: {in: [512]}
        rope_dim: {in: [0, 64]}
        strided_pages: {in: [false]}
      cudagraph: true
      checked: {100: contract, 103: contract}
      why: Uses this GPU's own tensor cores, which our kernels do not. We have not timed it against ours.

    - id: flashmla-fp8-sm90
      kernel: flashmla.sparse_decode
      sm: [90]
      needs: *flashmla-decode
      when: *flashmla-fp8
      fastest_when:
        - {num_heads: {min: 65}, tokens: {min: 64, max: 1023}}
      cudagraph: true
      checked: {90: ran}
      why: Ahead of ours on large decode batches with 128 heads, and behind it on prompts.

    - id: flashmla-bf16-sm90
      kernel: flashmla.sparse_prefill
      sm: [90]
      needs: *flashmla-prefill
      when: *flashmla-bf16
      fastest_when:
        - {num_heads: {min: 64}, tokens: {min: 512}}
      cudagraph: true
      checked: {90: ran}
      why: The fastest on prompts with many heads. It never splits a row, so a few tokens leave most SMs idle.

    - id: cuda-attend-wide
      kernel: cuda.attend_wide
      sm: [90]
      needs: {cuda: "12.9", install: pip install cuda-bindings}
      when:
        kv_lora_rank: {in: [512]}
        rope_dim: {in: [0, 64]}
        scales: {in: [pow2]}
      fastest_when:
        - {num_heads: {min: 65}, tokens: {min: 3}}
        - {cache_format: {in: [fp8_ds_mla]}, num_heads: {min: 33}, tokens: {min: 7}}
        - {cache_format: {in: [bf16]}, num_heads: {min: 33}, tokens: {min: 9}}
        - {cache_format: {in: [bf16]}, num_heads: {min: 17}, tokens: {min: 25}}
      cudagraph: true
      checked: {90: ran}
      why: 64 heads a block on wgmma. It dequantizes to bf16, which is exact only under power-of-two scales.

    - id: cuda-attend-slim
      kernel: cuda.attend_slim
      sm: [90]
      needs: {cuda: "12.9", install: pip install cuda-bindings}
      when:
        kv_lora_rank: {in: [512]}
        rope_dim: {in: [0, 64]}
      cudagraph: true
      checked: {90: ran}
      why: 8, 16 or 32 heads a block, with the keys as the product's rows, so tensor-parallel ranks do not pay for 64.

    - id: cuda-attend
      kernel: cuda.attend
      sm: [90, 100, 103, 120, 121]
      needs: {cuda: "12.9", install: pip install cuda-bindings}
      when:
        kv_lora_rank: {in: [512]}
        rope_dim: {in: [0, 64]}
      cudagraph: true
      checked: {90: ran, 100: compiled, 103: compiled, 120: compiled, 121: compiled}
      why: Works in groups of 16 heads, so tensor-parallel ranks do not pay for 64.

    - id: triton-attend-bf16
      kernel: triton.attend
      sm: [90]
      needs: {install: pip install triton}
      when:
        cache_format: {in: [bf16]}
        kv_lora_rank: {in: [512]}
        rope_dim: {in: [0, 64]}
      fastest_when:
        - {tokens: {max: 1}}
      cudagraph: true
      checked: {90: ran}
      why: The portable kernel, which is ahead of the vendors on a single bf16 token. Saved tunings know it by this id.

    - id: triton-attend
      kernel: triton.attend
      sm: [90, 100, 103, 120, 121]
      portable: true
      min_sm: 80
      cpu: interpreter
      needs: {install: pip install triton}
      when:
        kv_lora_rank: {in: [512]}
        rope_dim: {in: [0, 64]}
      fastest_when: # elsewhere it yields to a vendor's kernel, even one outside its own best range
        - {num_heads: {max: 32}, tokens: {max: 8}}
        - {cache_format: {in: [bf16]}, num_heads: {max: 16}}
        - {tokens: {max: 1}}
      cudagraph: true
      checked: {90: ran, 100: compiled, 103: compiled, 120: compiled, 121: compiled}
      why: The portable split-row attention. Reads either cache format in place.

    - id: torch-attend
      kernel: torch.attend
      sm: [90, 100, 103, 120, 121]
      portable: true
      cpu: always
      cudagraph: true
      checked: {90: ran}
      why: The last resort. Runs anywhere, at any geometry.
