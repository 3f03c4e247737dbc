#!/usr/bin/env bash
# Tests the vLLM plugin against the real vLLM, on the CPU. Arguments go to pytest.
# The first run builds an environment in $MLA_DISPATCH_VLLM_VENV (default: under ~/.cache); later runs reuse it.
set -euo pipefail
cd "$(dirname "$0")/.."

VLLM=0.35.0
TORCH=2.13.0
venv=${MLA_DISPATCH_VLLM_VENV:-${XDG_CACHE_HOME:-$HOME/.cache}/mla-dispatch/vllm-$VLLM}
python=$venv/bin/python

# vLLM's own requirements, less the GPU kernel libraries and media codecs: many gigabytes that no CPU test loads.
requirements() {
    "$python" - <<'PY'
import re
from importlib.metadata import requires

left_out = re.compile(
    r"torch|nvidia|flashinfer|tilelang|apache-tvm|nvtx|quack|tokenspeed|humming|fastsafetensors|instanttensor|pynv",
    re.IGNORECASE,
)
print("\n".join(line for line in requires("vllm") if "extra ==" not in line and not left_out.match(line)))
PY
}

stamp="vllm $VLLM, torch $TORCH, $PWD, $(cksum < pyproject.toml)"
if [ "$(cat "$venv/ready" 2>/dev/null)" != "$stamp" ]; then
    [ -x "$python" ] || "${PYTHON:-python3}" -m venv "$venv"
    pip=("$python" -m pip install --quiet --no-compile --no-warn-conflicts)
    "${pip[@]}" --no-deps "vllm==$VLLM"
    requirements > "$venv/requirements.txt"
    "${pip[@]}" "torch==$TORCH" triton pytest --requirement "$venv/requirements.txt" --editable .
    echo "$stamp" > "$venv/ready"
fi

export MLA_DISPATCH_TEST_VLLM=1 MLA_DISPATCH_VLLM=1 VLLM_TARGET_DEVICE=cpu
# With no device visible, vLLM keeps its Triton kernels, which then run in the interpreter.
export CUDA_VISIBLE_DEVICES='' TRITON_INTERPRET=1
export HF_HUB_OFFLINE=1 VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
export VLLM_CACHE_ROOT=$venv/cache
exec "$python" -m pytest tests/integrations/vllm "$@"
