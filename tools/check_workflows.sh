#!/usr/bin/env bash
# Runs actionlint, from PATH or from where `.ci/run lint` installs it.
set -euo pipefail
cd "$(dirname "$0")/.."

PATH=$PATH:$PWD/.venv/actionlint/bin
if command -v actionlint >/dev/null; then
    exec actionlint "$@"
fi
echo "SKIPPED: install actionlint, or install micromamba and run .ci/run lint"
