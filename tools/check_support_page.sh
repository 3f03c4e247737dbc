#!/usr/bin/env bash
# Fails unless docs/support.md is what the shipped matrix gives.
set -euo pipefail
cd "$(dirname "$0")/.."

unset MLA_DISPATCH_MATRIX
.venv/bin/mla-dispatch matrix --format markdown | diff -u docs/support.md - && exit
echo "docs/support.md is stale. Run: mla-dispatch matrix --format markdown > docs/support.md"
exit 1
