#!/usr/bin/env bash
# Every check and timing that needs a GPU. SCALEKEEPER_NO_BUILD=1 uses what is built already.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source scripts/setup.sh

if ! nvidia-smi -L 2>/dev/null; then
  echo "There is no GPU here, so nothing was run. ./dev test runs the CUDA source on the emulator." >&2
  exit 2
fi
if [[ -z ${SCALEKEEPER_NO_BUILD:-} ]]; then
  build_develop --target gpu_tests gpu_bench device_step
  build_python
fi
bin=build/release/bin
python=.venv/bin/python
[[ -x $python ]] || python=python3

failed=()
check() {
  echo "== $*"
  "$@" || failed+=("$*")
}

# A test that skips for want of a usable card has checked nothing.
all_gpu_tests() { "$bin/gpu_tests" | awk '{ print } /no GPU/ { idle = 1 } END { exit idle }'; }

check all_gpu_tests
check tests/scripts/device_example.sh "$PWD" "$PWD/build/release"
# The sanitizer is slow, so it gets the tests with the most edges for the fewest launches.
edges='*EveryShortLength*:*TenThousand*:*BlocksShare*:*ReplaysFromAGraph*'
for tool in memcheck racecheck; do
  check compute-sanitizer --tool "$tool" --error-exitcode 1 "$bin/gpu_tests" --gtest_filter="$edges"
done
check "$python" -m pytest -q -m gpu tests/python/test_device.py
check "$bin/gpu_bench"
check "$python" bench/scaler_step.py cuda

((${#failed[@]} == 0)) || printf 'FAILED: %s\n' "${failed[@]}"
((${#failed[@]} == 0))
