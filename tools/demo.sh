#!/usr/bin/env bash
# Sets up .venv and runs `mla-dispatch demo`, with any arguments given.
set -euo pipefail
# shellcheck source=tools/venv.sh
source "$(dirname "$0")/venv.sh"

if has_nvidia_gpu; then use_venv triton,cuda; else use_venv ""; fi
exec python -m mla_dispatch demo "$@"
