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
      why: One launch quantizes and writes both caches.

    - id: torch-write
      kernel: torch.write
      sm: [90, 100, 103, 120, 121]
      portable: true
      cpu: always
      cudagraph: true
      why: The last resort. Runs anywhere, at any geometry.

  scores:
    - id: deepgemm-sm90
      kernel: deepgemm.scores
      sm: [90]
      needs:
        features: [sm90_fp8_paged_mqa]
        nvcc: "12.3"
        install: pip install sgl-deep-gemm==0.1.3
      when:
        index_format: {in: [fp8]}
        index_dim: {in: [128]}
        index_heads: {max: 64}
        page_size: {in: [64]}
      cudagraph: true
      why: Near the memory floor once there is work, and the fastest prefill.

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
      cudagraph: true
      why: FP8 paged MQA that quantizes the query itself, and reads a request's keys once for all its tokens.

    - id: torch-scores
      kernel: torch.scores
      sm: [90, 100, 103, 120, 121]
      portable: true
      cpu: always
      when:
        index_format: {in: [fp8]}
      cudagraph: false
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
      why: An exact radix select that spreads one row over a thread-block cluster, in one launch.

    - id: triton-top-k
      kernel: triton.top_k
      sm: [90, 100, 103, 120, 121]
      portable: true
      min_sm: 80
      cpu: interpreter
      needs: {install: pip install triton}
      cudagraph: true
      why: The portable exact radix select, fused with the page lookup.

    - id: torch-top-k
      kernel: torch.top_k
      sm: [90, 100, 103, 120, 121]
      portable: true
      cpu: always
      cudagraph: true
      why: The last resort. Runs anywhere.

  attend:
    - id: flashmla-fp8
      kernel: flashmla.sparse_decode
      sm: [90, 100, 103]
      needs:
        symbols: {flash_mla_with_kvcache: [indices, is_fp8_kvcache]}
        features: [FlashMLASchedMeta, v3.2_kernels]
        install: pip install --no-deps sgl-flash-mla==1.0.0
      when:
        cache_format: {in: [fp8_ds_mla]}
        kv_lora_rank: {in: [512]}
        rope_dim: {in: [64]}
        # SM100 keeps only a scale's exponent. SM90 rounds it to bf16, which costs more than our 5e-3.
        scales: {in: [pow2]}
        strided_pages: {in: [false]}
      fastest_when:
        - {num_heads: {min: 33}, tokens: {min: 8}}
      cudagraph: true
      why: The fastest with many heads. It pads fewer to 64.

    - id: flashmla-bf16
      kernel: flashmla.sparse_prefill
      sm: [90, 100, 103]
      needs:
        symbols: {flash_mla_sparse_fwd: [indices, sm_scale]}
        features: [FlashMLASchedMeta, v3.2_kernels]
        install: pip install --no-deps sgl-flash-mla==1.0.0
      when:
        cache_format: {in: [bf16]}
        kv_lora_rank: {in: [512]}
        rope_dim: {in: [0, 64]}
        strided_pages: {in: [false]}
      fastest_when:
        - {num_heads: {min: 33}, tokens: {min: 48}}
      cudagraph: true
      why: The fastest with many heads and tokens. It never splits a row, so a few tokens leave most SMs idle.

    - id: cuda-attend
      kernel: cuda.attend
      sm: [90, 100, 103, 120, 121]
      needs: {cuda: "12.9", install: pip install cuda-bindings}
      when:
        kv_lora_rank: {in: [512]}
        rope_dim: {in: [0, 64]}
      cudagraph: true
      why: Works in groups of 16 heads, so tensor-parallel ranks do not pay for 64.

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
      cudagraph: true
      why: The portable split-row attention. Reads either cache format in place.

    - id: torch-attend
      kernel: torch.attend
      sm: [90, 100, 103, 120, 121]
      portable: true
      cpu: always
      cudagraph: true
      why: The last resort. Runs anywhere, at any geometry.
