#!/usr/bin/env bash
# On a real card: the tests and the demo, with our kernels alone and then with the vendors' too.
# Usage: tools/check_gpu.sh 120
set -euo pipefail
# shellcheck source=tools/venv.sh
source "$(dirname "$0")/venv.sh"
cd "$ROOT"

use_venv test
# Without its card, the tests would skip and the job would pass.
python - "${1:?give the SM version that the card must have}" <<'PY'
import sys

import mla_dispatch as md

gpu = md.probe("cuda").gpu
sys.exit(0 if str(gpu.sm) == sys.argv[1] else f"expected SM{sys.argv[1]}, found {gpu.name} (SM{gpu.sm})")
PY
MLA_DISPATCH_DISABLE=flashmla,flashinfer,deepgemm mla-dispatch demo

use_venv test,flashinfer,deepgemm
pip_install --no-deps sgl-flash-mla==1.0.0 # its extra would replace torch
mla-dispatch doctor --verify
mla-dispatch demo
tools/test.sh
