#!/usr/bin/env bash
# Installs the project as a wheel, from its sdist and from a git URL (so from HEAD), and runs the demo from each
# outside the checkout. The dependencies come from .venv.
set -euo pipefail
# shellcheck source=tools/venv.sh
source "$(dirname "$0")/venv.sh"

use_venv lint
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
(cd "$ROOT" && python -m hatchling build --directory "$scratch/dist")

for source in dist/*.whl dist/*.tar.gz "git+file://${ROOT// /%20}"; do
    site=$scratch/site
    rm -rf "$site"
    pip_install --no-deps --target "$site" "$source"
    git -C "$ROOT" ls-tree -r --name-only HEAD mla_dispatch | (cd "$site" && xargs ls >/dev/null)
    PYTHONPATH=$site python -c 'import sys, mla_dispatch; assert mla_dispatch.__file__.startswith(sys.argv[1])' "$site"
    echo "The demo, installed from $source:"
    PYTHONPATH=$site "$site/bin/mla-dispatch" demo --context 256 --steps 2 | tail -n 6
done
