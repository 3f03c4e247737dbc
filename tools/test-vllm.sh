#!/usr/bin/env bash
# Tests the vLLM plugin against the real vLLM, on the CPU. Arguments go to pytest.
# The first run builds an environment in $MLA_DISPATCH_VLLM_VENV (default: under ~/.cache); later runs reuse it.
set -euo pipefail
# shellcheck source=tools/venv.sh
source "$(dirname "$0")/venv.sh"
cd "$ROOT"

VLLM=0.35.0
use_engine_venv "${MLA_DISPATCH_VLLM_VENV:-${XDG_CACHE_HOME:-$HOME/.cache}/mla-dispatch/vllm-$VLLM}" vllm $VLLM \
    'torch|nvidia|flashinfer|tilelang|apache-tvm|nvtx|quack|tokenspeed|humming|fastsafetensors|instanttensor|pynv'

export MLA_DISPATCH_TEST_VLLM=1 MLA_DISPATCH_VLLM=1 VLLM_TARGET_DEVICE=cpu
# With no device visible, vLLM keeps its Triton kernels, which then run in the interpreter.
export CUDA_VISIBLE_DEVICES='' TRITON_INTERPRET=1
export HF_HUB_OFFLINE=1 VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
export VLLM_CACHE_ROOT=$VENV/cache
exec python -m pytest tests/integrations/vllm "$@"
