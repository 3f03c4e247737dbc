#!/usr/bin/env bash
# Runs our kernels on padded and out-of-range inputs under compute-sanitizer. Needs a GPU and the CUDA toolkit.
# Usage: tools/memcheck.sh [pytest -k expression for the rules, by default all Triton and CUDA ones] [processes]
# MLA_DISPATCH_ROUTE_AS=sm80 checks that card's kernels.
set -euo pipefail
cd "$(dirname "$0")/.."

rules=${1:-triton- or cuda-}
processes=${2:-$(($(nproc) < 8 ? $(nproc) : 8))}
cases="out_of_range or padding or nan_scores or misaligned or test_batches or outside_either_pool or narrower"
cases+=" or pages_of_any_size or each_rule_is_exact or test_candidates or inside_their_candidates"
cases+=" or ((holes or nothing_else or test_shapes) and page_48) or (clustered and 131000 and normal)"

# Without torch's caching, each tensor is an allocation of its own, so an overrun lands outside one.
PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --padding 256 --error-exitcode 1 \
    --target-processes all --report-api-errors no --kernel-name-exclude kns=native --print-limit 10 \
    python3 -m pytest tests/conformance --tb=short -q -n "$processes" -k "($rules) and ($cases)"
