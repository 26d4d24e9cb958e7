#!/usr/bin/env bash
# Install a wheel or a git URL in a new environment, and use it away from the checkout.
# Usage: release/smoke_test.sh WHEEL_OR_URL [FURTHER_REQUIREMENTS...]
set -euo pipefail
unset PYTHONPATH KERNELPOOL_PACKS
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
export KERNELPOOL_HOME="$folder/home"

"${PYTHON:-python3}" -m venv "$folder/venv"
"$folder/venv/bin/pip" install -q "$@"
cd "$folder"
venv/bin/kernelpool tune example
if [[ $1 == *.whl ]]; then
    venv/bin/python -c "import sys, kernelpool; kernelpool.load_pack(); sys.exit('triton' in sys.modules)"
fi
