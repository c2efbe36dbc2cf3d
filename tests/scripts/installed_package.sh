#!/usr/bin/env bash
# The examples build on their own against the installed package, after it has been moved.
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"

cmake --install "$build_dir" --prefix first >/dev/null
mv first prefix
cp -r "$source_dir/examples" .
if grep -rl boost/ prefix/include; then fail "a public header includes Boost"; fi
if grep -rl "$source_dir" prefix/lib*/cmake; then fail "the package refers to the checkout"; fi

expect 0 'Build files' cmake -G Ninja -S examples -B build -DCMAKE_PREFIX_PATH="$PWD/prefix" \
  -DCMAKE_CXX_FLAGS_RELEASE=-O1
expect 0 'Linking' cmake --build build
expect 1 'nonfinite_loss' build/language_model --break-forward
expect 0 '^[0-9]' prefix/bin/scalekeeper --version
