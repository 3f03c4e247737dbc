#!/usr/bin/env bash
# The transformers integration under another release than .venv's, which is the oldest that it supports.
# Usage: tools/test-transformers.sh [VERSION], by default the newest that it knows.
set -euo pipefail
# shellcheck source=tools/venv.sh
source "$(dirname "$0")/venv.sh"

use_venv test
cd "$ROOT"
version=${1:-$(python -c 'from mla_dispatch.integrations.transformers.families import NEWEST; print(f"{NEWEST}.*")')}
beside=$VENV/transformers-${version%.\*}
pip_install --target "$beside" "transformers==$version" "numpy==$(python -c 'import numpy; print(numpy.__version__)')"
export PYTHONPATH=$beside OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
python -c 'import transformers; print("transformers", transformers.__version__)'
exec python -m pytest --numprocesses=auto --maxprocesses=4 tests/integrations/transformers
