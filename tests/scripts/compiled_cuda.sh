#!/usr/bin/env bash
# The compiled passes load and store 16 bytes at a time, and use no local memory.
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"

nvcc=$3
oldest=$("$nvcc" --list-gpu-code | awk -F_ '$2 >= 60 { print; exit }')
for card in "$oldest" sm_90; do
  "$nvcc" -std=c++20 -O3 --fmad=false -arch="$card" -cubin -Xptxas -v --keep -I"$source_dir" \
    -I"$source_dir/kernels/include" "$source_dir/kernels/cuda/tensor_list.cu" 2>report
  clean=$(grep -A1 'properties for .*pass_kernel' report |
    grep -c ' 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads')
  ((clean == 6)) || fail "$card: $(cat report)"
  # Each of the five kernels that read the data has four loads in flight for each of three types.
  loads=$(grep -Ec 'ld\.global\.cg\.v4\.[ub]32' tensor_list.ptx)
  ((loads >= 60)) || fail "$card has only $loads loads of 16 bytes"
  grep -Eq 'st\.global\.wb\.v4\.[ub]32' tensor_list.ptx || fail "$card has no store of 16 bytes"
done
