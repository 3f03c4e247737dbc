# shellcheck shell=bash
# Sourced by the other scripts. `use_venv EXTRAS` makes .venv in the checkout, installs the package there with
# those extras, and puts it on PATH. PYTHON names the interpreter to build it from, and CPU_TORCH_INDEX an index
# to take torch from when there is no GPU.

CPU_TORCH=2.13.0
GPU_TORCH=2.11.0 # with its Triton 3.6 and CUDA 13.0, what the kernels ran on
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=$ROOT/.venv

has_nvidia_gpu() {
    [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]
}

find_python() {
    local candidates=(python3 python3.13 python3.12 python3.11) candidate
    [[ -z ${PYTHON:-} ]] || candidates=("$PYTHON")
    for candidate in "${candidates[@]}"; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "Python 3.11 or newer is needed, and ${candidates[0]} is not that. Set PYTHON to one." >&2
    return 1
}

# A clone that was moved keeps a venv whose scripts point at the old place.
venv_is_usable() {
    [[ $(cat "$VENV/.place" 2>/dev/null) == "$VENV" ]] && "$VENV/bin/python" -m pip --version >/dev/null 2>&1
}

requirements() {
    cat "$ROOT/pyproject.toml" "$ROOT/tools/compilers.txt"
}

pip_install() {
    python -m pip install -qq --no-compile "$@"
}

# First, and pinned: left to itself, pip takes the newest CUDA build even where it is offered a CPU one.
install_torch() {
    if has_nvidia_gpu; then
        pip_install "torch==$GPU_TORCH"
    else
        pip_install ${CPU_TORCH_INDEX:+--index-url "$CPU_TORCH_INDEX"} "torch==$CPU_TORCH"
    fi
}

use_venv() {
    local extras=$1 python stamp pins=()
    if ! venv_is_usable; then
        python=$(find_python)
        rm -f "$VENV"/.installed-*
        "$python" -m venv "$VENV"
        echo "$VENV" >"$VENV/.place"
    fi
    export PATH=$VENV/bin:$PATH
    unset PYTHONDONTWRITEBYTECODE # pip compiles nothing here, so every process would compile torch anew
    stamp=$VENV/.installed-$extras
    if requirements | cmp -s - "$stamp"; then
        return
    fi
    echo "Installing into $VENV. This takes a minute or more, once." >&2
    python -m pip show --quiet torch 2>/dev/null || install_torch
    if [[ $(python -m pip show torch 2>/dev/null) == *+cpu* ]]; then
        pins=(--constraint "$ROOT/tools/compilers.txt")
    fi
    pip_install "${pins[@]}" --editable "$ROOT${extras:+[$extras]}"
    requirements >"$stamp"
}
