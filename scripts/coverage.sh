#!/usr/bin/env bash
# Branch coverage of the machine and the estimators, from the scaler's unit tests and properties.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source scripts/setup.sh

need "${test_packages[@]}" "${clang_packages[@]}"
out=build/coverage
configure release -B "$out" -DCMAKE_CXX_COMPILER=clang++-19 -DCMAKE_CXX_FLAGS_RELEASE=-O0 \
  -DCMAKE_CXX_FLAGS="-fprofile-instr-generate -fcoverage-mapping" \
  -DSCALEKEEPER_CUDA=OFF -DSCALEKEEPER_TESTS=ON
cmake --build "$out" -j "$(nproc)" --target scaler_tests scaler_properties
rm -f "$out"/*.profraw
for suite in scaler_tests scaler_properties; do
  LLVM_PROFILE_FILE=$out/$suite.profraw "$out/bin/$suite" >"$out/$suite.log" 2>&1
done
llvm-profdata-19 merge -o "$out/all.profdata" "$out"/*.profraw
subject=("$out/bin/scaler_properties" -instr-profile "$out/all.profdata" scaler/machine scaler/estimators scaler/core.hpp)
llvm-cov-19 show -show-branches=count -show-instantiations=false "${subject[@]}" >"$out/branches.txt"
llvm-cov-19 report -show-region-summary=false "${subject[@]}"
echo "Each branch's counts are in $out/branches.txt."
