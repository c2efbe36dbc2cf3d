#!/usr/bin/env bash
# The CUDA example trains, where there is a GPU.
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"

nvidia-smi -L >/dev/null 2>&1 || { echo "skipped: no GPU" && exit 77; }
expect 0 'the first weight is 1.000' "$bin/device_step"
