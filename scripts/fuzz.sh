#!/usr/bin/env bash
# A fuzzing campaign across all targets. It resumes from build/fuzz/corpus, and keeps that small.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source scripts/setup.sh

if [[ ! ${1:-10m} =~ ^([1-9][0-9]{0,6})([smh]?)$ ]]; then
  echo "the duration is '$1', but must be like 90s, 10m or 2h" >&2
  exit 2
fi
seconds=${BASH_REMATCH[1]}
case ${BASH_REMATCH[2]} in
  m) seconds=$((seconds * 60)) ;;
  h) seconds=$((seconds * 3600)) ;;
esac

targets=(fuzz/corpus/*)
targets=("${targets[@]##*/}")
build_sanitize --target "${targets[@]/#/fuzz_}"
export OMP_NUM_THREADS=1
# The Python package has the last share.
share=$(((seconds + ${#targets[@]}) / (${#targets[@]} + 1)))

status=0
row='%-18s %8s %12s %8s %9s %7s\n'
# shellcheck disable=SC2059
printf "$row" target seconds executions edges features corpus
for target in "${targets[@]}"; do
  fuzzer=build/sanitize/bin/fuzz_$target
  corpus=build/fuzz/corpus/$target
  findings=build/fuzz/findings/$target
  log=build/fuzz/$target.log
  mkdir -p "$corpus" "$findings"
  if "$fuzzer" -max_total_time="$share" -timeout=20 -print_final_stats=1 \
    -artifact_prefix="$findings/" "$corpus" "fuzz/corpus/$target" >"$log" 2>&1; then
    mkdir -p "$corpus.new"
    "$fuzzer" -merge=1 "$corpus.new" "$corpus" >"$log.merge" 2>&1
    rm -r "$corpus"
    mv "$corpus.new" "$corpus"
  else
    status=1
    finding=$(sed -n 's/.*Test unit written to //p' "$log")
    "$fuzzer" -minimize_crash=1 -max_total_time=20 -artifact_prefix="$findings/" \
      -exact_artifact_path="$finding.small" "$finding" >"$log.minimise" 2>&1 || true
    [[ ! -f $finding.small ]] || finding=$finding.small
    echo "FOUND by $target: $finding (see $log). Once fixed, keep it in fuzz/corpus/$target."
  fi
  read -r edges features < <(sed -n 's/.*cov: \([0-9]*\) ft: \([0-9]*\).*/\1 \2/p' "$log" | tail -n 1) || true
  # shellcheck disable=SC2059
  printf "$row" "$target" "$share" "$(sed -n 's/stat::number_of_executed_units: *//p' "$log")" \
    "$edges" "$features" "$(find "$corpus" -type f | wc -l)"
done

# Hypothesis counts examples and not seconds, and runs about 15 a second on each of two devices.
build_python
echo "GradScaler in any order of calls, on the host and the emulated device:"
export SCALEKEEPER_EXAMPLES=$((8 * share))
run_pytest tests/python/test_any_order.py || status=1
.venv/bin/python tests/python/emulator.py -m gpu tests/python/test_any_order.py || status=1
exit "$status"
