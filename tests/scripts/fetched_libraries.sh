#!/usr/bin/env bash
# A machine without the libraries builds its own from local copies, and can use what it installs.
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"

copies=$(cd "$source_dir" && bash -euc 'source scripts/setup.sh; library_sources -D') ||
  { echo "skipped: Debian 12's source packages are not to be had" && exit 77; }
mapfile -t copies <<<"$copies"
missing=(-DCMAKE_DISABLE_FIND_PACKAGE_{Boost,fmt,hwy,nlohmann_json}"=ON" -DCMAKE_CXX_FLAGS_RELEASE=-O0)

expect 0 'its own copy of boost' cmake -G Ninja -S "$source_dir" -B library "${missing[@]}" \
  "${copies[@]}" -DSCALEKEEPER_CUDA=OFF -DSCALEKEEPER_CLI=OFF
expect 0 'libscalekeeper_highway' cmake --build library
cmake --install library --prefix prefix >/dev/null

cat >CMakeLists.txt <<END
cmake_minimum_required(VERSION 3.25)
project(trainer LANGUAGES CXX)
find_package(scalekeeper REQUIRED)
add_executable(trainer main.cpp)
target_link_libraries(trainer PRIVATE scalekeeper::scalekeeper)
END
cat >main.cpp <<END
#include <cstdio>
#include <scalekeeper/kernels.hpp>
int main() {
  float values[] = {3, 4};
  const scalekeeper::Tensor tensor{values, 2};
  std::printf("norm %g\n", scalekeeper::cpu::census({&tensor, 1}).norm());
}
END
expect 0 'Build files' cmake -G Ninja -B build "${missing[@]}" -DCMAKE_PREFIX_PATH="$PWD/prefix"
expect 0 'Linking' cmake --build build
expect 0 'norm 5$' build/trainer
if ldd build/trainer | grep -E 'libfmt|libhwy'; then fail "it uses the machine's libraries"; fi
