#!/usr/bin/env bash
# Three real processes agree on the norm, the failing step and the offending rank.
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"

[[ -x $bin/mpi_ranks ]] || { echo "skipped: MPI was not found" && exit 77; }
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMP_NUM_THREADS=1
expect 0 'the loss is NaN on rank 2' timeout 60 mpirun --oversubscribe --mca btl self,vader \
  --mca oob_tcp_if_include lo --mca plm isolated -n 3 "$bin/mpi_ranks"
[[ $(grep -c 'last norm 8.6603, stopped at step 62 by rank 2' out) == 3 ]] || fail "$(cat out)"
