#!/usr/bin/env bash
# The figures of docs/performance.md. Run it on a quiet machine.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source scripts/setup.sh

part=${1:-all}
if [[ ! $part =~ ^(all|cpp|python|tools)$ ]]; then
  echo "the part is '$part', but must be cpp, python or tools" >&2
  exit 2
fi
build_develop --target cpu_bench cross_validate scalekeeper_cli
[[ $part == cpp ]] || build_python

if [[ $part =~ all|cpp ]]; then
  build/release/bin/cpu_bench
  build/release/bin/cross_validate tests/data/traces/*.csv
fi
if [[ $part =~ all|python ]]; then
  .venv/bin/python bench/scaler_step.py cpu
  .venv/bin/python bench/attached.py cpu
  echo "| Set-up | Ranks | scalekeeper, ms | Stock, ms | Speed-up |"
  for ranks in 2 4; do
    PATH=$PWD/.venv/bin:$PATH DS_ACCELERATOR=cpu OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo torchrun \
      --master-addr 127.0.0.1 --nproc-per-node "$ranks" bench/across_ranks.py | grep '^|'
  done
fi
if [[ $part =~ all|tools ]]; then
  need time
  bench/tools.sh
fi
