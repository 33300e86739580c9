#!/usr/bin/env bash
# Installs $1 (a wheel or a git URL) into a new environment outside the checkout, and uses it.
set -euo pipefail
example="$(cd "$(dirname "$0")/../.." && pwd)/examples/unmodified.py"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"${UV:-uv}" venv --quiet --python "${PYTHON:-python3}" env
"${UV:-uv}" pip install --quiet --python env "$1"
cp "$example" train.py
env/bin/steptime run --run-dir run train.py 2> log || { cat log; exit 1; }
grep "Loop train  64 steps" log
env/bin/steptime report run -o report.html
grep -q "Step time of train" report.html
