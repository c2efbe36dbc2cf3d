#!/usr/bin/env bash
# The audit of children that work, crash, hang and talk nonsense, and the C++ example.
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"

audit=("$bin/scalekeeper" audit)

# The protocol's example from the docs.
awk '/^```/ { inside = $0 == "```sh title=child.sh"; next } inside' "$source_dir/docs/audit.md" >child.sh
expect 1 'no_endless_skipping +BROKEN' "${audit[@]}" -- sh child.sh
grep -q 'resume_is_exact *not applicable' out || fail "$(cat out)"

expect 2 'cannot run "no-such-program"' "${audit[@]}" -- no-such-program
expect 2 'exited with status 3 before it answered "start"' "${audit[@]}" -- sh -c 'exit 3'
expect 2 'exited with status 4' "${audit[@]}" -- sh -c 'exec >&-; sleep 3; exit 4'
expect 2 'killed by signal 9' "${audit[@]}" -- sh -c 'read -r _; echo ready scale=1; kill -9 $$'
expect 2 'with "\\x1b\[2J", but the answer must begin with ready' \
  "${audit[@]}" -- sh -c 'read -r _; printf "\033[2J\n"'
expect 2 'must have scale=NUMBER' "${audit[@]}" -- sh -c 'read -r _; echo ready'
expect 2 'longer than the limit' "${audit[@]}" -- cat /dev/zero

expect 2 'did not answer "start" within 0.3 seconds' \
  "${audit[@]}" --timeout 0.3 -- sh -c 'sleep 100 & echo $! >grandchild; wait'
sleep 0.2
state=$(cut -d ' ' -f 3 "/proc/$(cat grandchild)/stat" 2>/dev/null || echo gone)
[[ $state == gone || $state == Z ]] || fail "the child's own child is still running"

expect 1 '3 FAILED TESTS' "$bin/audit_suite"
for rule in applied_is_finite bad_loss_keeps_scale no_endless_skipping; do
  grep -q "FAILED.*$rule" out || fail "the example's suite misses $rule"
done
