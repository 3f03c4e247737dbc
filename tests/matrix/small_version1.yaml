# A version 1 file. Every later release must still read it.
version: 1

cache_formats:
  aliases: {fp8: fp8_ds_mla, bf16: bf16}
  index_aliases: {fp8: fp8, fp4: fp4}
  refused: {fp8_e5m2: nothing reads it}
  auto: bf16
  auto_by_sm: {120: fp8_ds_mla}

known_bad:
  - distribution: cuda-bindings
    versions: "==13.1.0"
    torch: "<2.12"
    sm: [90]
    reason: fails its first call
    fix: pip install cuda-bindings==13.2.0

ops:
  write:
    - &last-resort
      id: slow-write
      kernel: torch.write
      sm: [90, 120]
      portable: true
      cpu: always
      cudagraph: true
      why: Runs anywhere.
  scores:
    - id: paged-scores
      kernel: triton.scores
      sm: [90, 120]
      when:
        batch: {in: [decode, speculative]}
      cudagraph: true
      why: Only for decode.
    - {<<: *last-resort, id: slow-scores, kernel: torch.scores, cudagraph: false}
  top_k:
    - {<<: *last-resort, id: slow-top-k, kernel: torch.top_k}
  attend:
    - id: wide
      kernel: cuda.attend_wide
      sm: [90]
      needs:
        symbols: {launch: [grid, stream]}
        features: [sm90]
        since: "13.0"
        cuda: "12.9"
        nvcc: "12.8"
        install: pip install cuda-bindings
      when:
        num_heads: {multiple_of: 16}
        cache_format: {in: [fp8_ds_mla]}
        tokens: {min: 9}
      fastest_when:
        - {num_heads: {min: 64}}
        - {tokens: {min: 129}}
      cudagraph: true
      checked: {90: ran}
      why: Best with many heads or many tokens.
    - id: narrow
      kernel: triton.attend
      sm: [90, 120]
      portable: true
      min_sm: 80
      cpu: interpreter
      needs: {install: pip install triton}
      when:
        deterministic: {in: [false]}
        tokens: {max: 1024}
      cudagraph: true
      checked: {90: ran, 120: compiled}
      why: Portable.
    - {<<: *last-resort, id: slow-attend, kernel: torch.attend}
