# shellcheck shell=bash
# Sourced by the other scripts. `use_venv EXTRAS` makes .venv in the checkout, installs the package there with
# those extras, and puts it on PATH. PYTHON names the interpreter to build it from, and CPU_TORCH_INDEX an index
# to take torch from when there is no GPU.

CPU_TORCH=2.13.0
GPU_TORCH=2.11.0 # with its Triton 3.6 and CUDA 13.0, what the kernels ran on
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=$ROOT/.venv
UV_HOME=$VENV/uv # uv comes through pip, so that Python is all that a machine needs

has_nvidia_gpu() {
    [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]
}

uv() {
    "$UV_HOME/bin/uv" --quiet "$@"
}

pip_install() {
    uv pip install --python "$VENV" "$@"
}

make_venv() {
    echo "Installing into $VENV. This may take a few minutes, once." >&2
    "${PYTHON:-python3}" -m venv --clear "$UV_HOME"
    "$UV_HOME/bin/python" -m pip install -qq "uv~=0.13.15"
    follow_pip
    uv venv --allow-existing --relocatable --seed --no-project --no-managed-python --python "${PYTHON:->=3.11}" "$VENV"
}

# uv reads none of pip's configuration, which is where a machine names its mirror or its own build of torch.
follow_pip() {
    local exports
    exports=$("$UV_HOME/bin/python" "$ROOT/tools/uv_settings.py")
    eval "$exports"
}

# First, and pinned: a range takes the newest CUDA build even where a CPU one is offered.
install_torch() {
    if has_nvidia_gpu; then
        pip_install "torch==$GPU_TORCH"
    else
        pip_install ${CPU_TORCH_INDEX:+--default-index "$CPU_TORCH_INDEX"} "torch==$CPU_TORCH"
    fi
}

torch_version() {
    "$VENV/bin/python" -c 'from importlib.metadata import version; print(version("torch"))' 2>/dev/null
}

use_venv() {
    local extras=$1 pins=()
    if [[ -x $UV_HOME/bin/uv && -x $VENV/bin/python ]]; then follow_pip; else make_venv; fi
    export PATH=$VENV/bin:$PATH
    unset PYTHONDONTWRITEBYTECODE # uv compiles nothing, so every process would compile torch anew
    torch_version >/dev/null || install_torch
    if [[ $(torch_version) == *+cpu* ]]; then
        pins=(--constraint "$ROOT/tools/compilers.txt")
    fi
    pip_install "${pins[@]}" --editable "$ROOT${extras:+[$extras]}"
}

# An engine's tests get an environment of their own: `use_engine_venv FOLDER NAME VERSION LEFT_OUT`. Of the engine's
# requirements, it lacks those that the pattern LEFT_OUT matches: many gigabytes that no CPU test loads.
use_engine_venv() {
    local name=$2 version=$3 left_out=$4
    VENV=$1 UV_HOME=$1/uv
    use_venv triton
    pip_install --no-deps "$name==$version"
    python -c 'import sys; from importlib.metadata import requires; print(*requires(sys.argv[1]), sep="\n")' "$name" |
        grep -viE "extra ==|^($left_out)" >"$VENV/requirements.txt"
    pip_install "torch==$(torch_version)" pytest --requirement "$VENV/requirements.txt"
}
