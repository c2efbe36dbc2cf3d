# shellcheck shell=bash disable=SC2034
# Each test runs in a scratch folder of its own, and stops at its first failure.
set -euo pipefail
source_dir=$1
build_dir=$2
bin=$build_dir/bin
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch" || exit 1

fail() {
  echo "FAILED: $*"
  exit 1
}

# expect STATUS PATTERN COMMAND...: leaves what the command printed in the file `out`.
expect() {
  local wanted=$1 pattern=$2 status=0
  shift 2
  "$@" >out 2>&1 || status=$?
  if ((status != wanted)) || ! grep -Eq -- "$pattern" out; then
    cat out
    fail "$*: exit status $status, where $wanted and /$pattern/ were expected"
  fi
}
