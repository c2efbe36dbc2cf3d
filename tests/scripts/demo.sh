#!/usr/bin/env bash
# The language model trains in fp16 as in fp32, and its two options show what they promise.
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"

export OMP_NUM_THREADS=1
gap() { sed -n 's/.*a difference of \(.*\)%/\1/p' out; }

expect 0 'stable: the scale has settled' "$bin/language_model"
awk -v gap="$(gap)" 'BEGIN { exit !(gap > -2 && gap < 2) }' || fail "fp16 is $(gap)% from fp32"
grep -Eq 'Final loss: [01]\.' out || fail "the loss did not fall"

expect 0 'Final loss' "$bin/language_model" --unscaled
awk -v gap="$(gap)" 'BEGIN { exit !(gap > 10) }' || fail "unscaled fp16 is only $(gap)% worse"

expect 1 'training failed \(nonfinite_loss\).*forward pass overflowed in "hidden"' \
  "$bin/language_model" --break-forward
expect 2 'cannot read the text' "$bin/language_model" missing.txt
