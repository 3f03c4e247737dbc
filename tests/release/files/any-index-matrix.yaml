version: 1
cache_formats:
  aliases: {bf16: bf16, fp8_ds_mla: fp8_ds_mla}
  index_aliases: {fp8: fp8, fp4: fp4}
  auto: bf16
ops:
  write:
  - id: torch-write
    kernel: torch.write
    sm: [90, 100, 103, 120, 121]
    portable: true
    cpu: always
    cudagraph: true
    checked: {90: ran}
    why: Takes every format.
  scores:
  - id: torch-scores
    kernel: torch.scores
    sm: [90, 100, 103, 120, 121]
    portable: true
    cpu: always
    cudagraph: false
    checked: {90: ran}
    why: Takes every format.
  top_k:
  - id: torch-top-k
    kernel: torch.top_k
    sm: [90, 100, 103, 120, 121]
    portable: true
    cpu: always
    cudagraph: true
    checked: {90: ran}
    why: Takes every format.
  attend:
  - id: torch-attend
    kernel: torch.attend
    sm: [90, 100, 103, 120, 121]
    portable: true
    cpu: always
    cudagraph: true
    checked: {90: ran}
    why: Takes every format.
