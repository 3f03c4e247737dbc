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
