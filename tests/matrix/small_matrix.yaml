# A version 2 file. Every later release must still read it.
version: 2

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

kernels:
  write:
    - id: slow-write
      code: torch.write
      takes: {cache_format: [fp8_ds_mla, bf16], index_format: [fp8, fp4]}
      <<: &last-resort {features: [deterministic], cudagraph: true, why: Runs anywhere.}
  scores:
    - id: paged-scores
      code: triton.scores
      takes: {index_format: [fp8], batch: [decode, speculative]}
      cudagraph: true
      why: Only for decode.
    - {<<: *last-resort, id: slow-scores, code: torch.scores, takes: {index_format: [fp8]}, cudagraph: false}
  top_k:
    - {<<: *last-resort, id: slow-top-k, code: torch.top_k}
  attend:
    - {<<: *last-resort, id: slow-attend, code: torch.attend, takes: {cache_format: [fp8_ds_mla, bf16]}}
    - id: wide
      code: cuda.attend_wide
      takes:
        num_heads: {multiple_of: 16}
        cache_format: [fp8_ds_mla]
        tokens: {min: 9}
      features: [deterministic, arbitrary_scales]
      needs:
        symbols: {launch: [grid, stream]}
        features: [sm90]
        since: "13.0"
        cuda: "12.9"
        nvcc: "12.8"
        install: pip install cuda-bindings
      cudagraph: true
      checked: {90: ran}
      why: Best with many heads or many tokens.
    - id: narrow
      formerly: [slender]
      code: triton.attend
      takes:
        cache_format: [bf16, fp8_ds_mla]
        tokens: {max: 1024}
      needs: {install: pip install triton}
      cudagraph: true
      checked: {90: ran, 120: compiled}
      why: Portable.

architectures:
  sm120: &sm120
    write: [slow-write]
    scores: [paged-scores, slow-scores]
    top_k: [slow-top-k]
    attend: [narrow, slow-attend]
  sm90:
    <<: *sm120
    attend:
      - {kernel: wide, when: {num_heads: {min: 64}}}
      - {kernel: wide, when: {tokens: {min: 129}}}
      - narrow
      - wide
      - slow-attend
  sm80+: &portable {<<: *sm120, scores: [slow-scores]}
  other: {<<: *portable, attend: [slow-attend]}
  cpu: *portable
