#!/usr/bin/env bash
# Sets up .venv and runs the tests. Arguments go to pytest. Without a GPU, Triton's kernels run in its interpreter.
set -euo pipefail
# shellcheck source=tools/venv.sh
source "$(dirname "$0")/venv.sh"

use_venv test
cd "$ROOT"
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
exec python -m pytest --numprocesses=auto --maxprocesses=4 "$@"
