#!/usr/bin/env bash
# Builds each fuzz target and its seed corpus into $OUT, with the sanitizer that $CXXFLAGS names.
set -euo pipefail

targets=(fuzz/corpus/*)
targets=("${targets[@]##*/}")
# The distribution's libraries are built with libstdc++.
CXXFLAGS=${CXXFLAGS//-stdlib=libc++/} cmake -G Ninja -S . -B "$WORK/build" \
  -DCMAKE_CXX_FLAGS_RELEASE= -DSCALEKEEPER_CUDA=OFF -DSCALEKEEPER_TESTS=ON -DSCALEKEEPER_FUZZ=ON \
  -DSCALEKEEPER_FUZZ_ENGINE="$LIB_FUZZING_ENGINE"
cmake --build "$WORK/build" --target "${targets[@]/#/fuzz_}"

# The image that runs the targets has none of their shared libraries.
mkdir -p "$OUT/lib"
for target in "${targets[@]}"; do
  fuzzer=$OUT/fuzz_$target
  cp "$WORK/build/bin/fuzz_$target" "$fuzzer"
  ldd "$fuzzer" | awk '/lib(fmt|hwy|omp|boost|stdc)/ { print $3 }' | xargs -r cp -L -t "$OUT/lib"
  # shellcheck disable=SC2016
  patchelf --force-rpath --set-rpath '$ORIGIN/lib' "$fuzzer"
  zip -q -j "${fuzzer}_seed_corpus.zip" "fuzz/corpus/$target"/*
done
