#!/usr/bin/env bash
# The Python package's tests, against what `./dev python` last installed.
set -euo pipefail
cd "$1"
[[ -x .venv/bin/scalekeeper ]] || { echo "run ./dev python first" && exit 77; }
# shellcheck source=scripts/setup.sh
source scripts/setup.sh
run_pytest tests/python
