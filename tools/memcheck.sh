#!/usr/bin/env bash
# Runs our kernels on padded and out-of-range inputs under compute-sanitizer. Needs a GPU and the CUDA toolkit.
# Usage: tools/memcheck.sh [pytest -k expression for the rules, by default all Triton and CUDA ones]
set -euo pipefail
cd "$(dirname "$0")/.."

rules=${1:-triton- or cuda-}
cases="out_of_range or padding or nan_scores or misaligned or test_batches or ((holes or nothing_else or test_shapes) and page_48)"

# Without torch's caching, each tensor is an allocation of its own, so an overrun lands outside one.
PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --padding 256 --error-exitcode 1 \
    --report-api-errors no --kernel-name-exclude kns=native --print-limit 10 \
    python3 -m pytest tests/conformance --tb=short -v -k "($rules) and ($cases)"
