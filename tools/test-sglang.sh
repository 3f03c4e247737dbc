#!/usr/bin/env bash
# Tests the SGLang plugin against the real SGLang, on the CPU. Arguments go to pytest.
# The first run builds an environment in $MLA_DISPATCH_SGLANG_VENV (default: under ~/.cache); later runs reuse it.
set -euo pipefail
# shellcheck source=tools/venv.sh
source "$(dirname "$0")/venv.sh"
cd "$ROOT"

SGLANG=1.0.1
KERNELS='torch|cuda|nvidia-(cutlass|mathdx)|nvshmem|flashinfer|sgl|tilelang|quack|humming|kernels|timm'
OTHERS='modelscope|outlines|py-spy|tml'
use_engine_venv "${MLA_DISPATCH_SGLANG_VENV:-${XDG_CACHE_HOME:-$HOME/.cache}/mla-dispatch/sglang-$SGLANG}" \
    sglang $SGLANG "$KERNELS|$OTHERS"

export MLA_DISPATCH_TEST_SGLANG=1 MLA_DISPATCH_SGLANG=1
export CUDA_VISIBLE_DEVICES='' TRITON_INTERPRET=1 TORCHDYNAMO_DISABLE=1 HF_HUB_OFFLINE=1
exec python -m pytest tests/integrations/sglang "$@"
