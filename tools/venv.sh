# shellcheck shell=bash
# Sourced by the other scripts. `use_venv EXTRAS` makes .venv in the checkout, installs the package there with
# those extras, and puts it on PATH. PYTHON names the interpreter to build it from.

CPU_TORCH=2.13.0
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

use_venv() {
    local extras=$1 python stamp
    if ! venv_is_usable; then
        python=$(find_python)
        rm -f "$VENV"/.installed-*
        "$python" -m venv "$VENV"
        echo "$VENV" >"$VENV/.place"
    fi
    export PATH=$VENV/bin:$PATH
    stamp=$VENV/.installed-$extras
    if cmp -s "$ROOT/pyproject.toml" "$stamp"; then
        return
    fi
    echo "Installing into $VENV. This takes a few minutes, once." >&2
    if ! has_nvidia_gpu && ! python -m pip show --quiet torch 2>/dev/null; then
        # First, and pinned, so that pip takes a CPU build wherever its settings offer one.
        python -m pip install --quiet --no-compile "torch==$CPU_TORCH"
    fi
    python -m pip install --quiet --no-compile --editable "$ROOT${extras:+[$extras]}"
    cp "$ROOT/pyproject.toml" "$stamp"
}
