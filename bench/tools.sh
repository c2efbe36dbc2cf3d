#!/usr/bin/env bash
# Times the command-line tool: explain beside grep, at two sizes, and then simulate and audit.
set -euo pipefail
tool=build/release/bin/scalekeeper
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Prints the CPU seconds, wall seconds and peak megabytes of the best of three runs.
measure() {
  for _ in 1 2 3; do
    /usr/bin/time -q -f '%U %S %e %M' "$@" 2>&1 >"$scratch/out" | tail -n 1 || true
  done | awk '{ printf "%.2f %.2f %d\n", $1 + $2, $3, $4 / 1024 }' | sort -n | sed -n 1p
}

# A log of that many megabytes, as a framework would go on writing it.
write_log() {
  awk -v kind="$1" -v bytes="$(($2 * 1000000))" '
  function word(size, text) {
    while (length(text) < size) text = text sprintf("%c", 97 + int(rand() * 26))
    return text
  }
  BEGIN {
    for (n = 1; size < bytes; n++) {
      loss = 2 + 1 / n + rand() / 9
      if (kind == "megatron") line = sprintf(" [2025-01-01 10:00:00] iteration %8d/ 9999999 | consumed samples: %12d | elapsed time per iteration (ms): 882.6 | learning rate: 6.000E-05 | global batch size:   256 | lm loss: %E | loss scale: 65536.0 | grad norm: %.3f | number of skipped iterations:   0 | number of nan iterations:   0 |", n, n * 256, loss, loss / 4)
      if (kind == "trainer") line = sprintf("\r 12%%|#2        | %d/9999999 [01:20<13:49,  5.25s/it]\r                                        \r{\047loss\047: %.4f, \047grad_norm\047: %f, \047learning_rate\047: 1.354e-06, \047epoch\047: 0.11}", n, loss, loss / 4)
      if (kind == "script") line = sprintf("step %d loss %.4f", n, loss)
      if (kind == "deepspeed") line = sprintf("[2025-01-01 10:00:00,123] [INFO] [logging.py:96:log_dist] [Rank 0] step=%d, skipped=%d, lr=[9.6e-06], mom=[(0.9, 0.95)]\n[2025-01-01 10:00:00,124] [INFO] [timer.py:199:stop] epoch=0/micro_step=%d/global_step=%d, RunningAvgSamplesPerSec=173.3, CurrSamplesPerSec=173.1, MemAllocated=4.34GB\nsteps: %d loss: %.4f iter time (s): 11.979 samples/sec: 42.077", n, n / 1000, n, n, n, loss)
      if (kind == "overflows") line = sprintf("[2025-01-01 10:%02d:%02d,123] [INFO] [loss_scaler.py:183:update_scale] [deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 1, reducing to 1", n / 60 % 60, n % 60)
      if (kind == "csv") line = sprintf("%s%d,%.15f,%.15f,,0.0001,%d", n == 1 ? "epoch,train_loss,grad_norm,val_loss,lr,step\n0" : "", n / 1000, loss, loss / 4, n)
      if (kind == "json") line = sprintf("%s    {\n      \"epoch\": %.4f,\n      \"grad_norm\": %.15f,\n      \"learning_rate\": 1.354e-06,\n      \"loss\": %.4f,\n      \"step\": %d\n    },", n == 1 ? "{\n  \"log_history\": [\n" : "", n / 1000, loss / 4, loss, n)
      if (kind == "record") line = sprintf("{\"scalekeeper\": 1, \"step\": %d, \"skipped\": false, \"loss\": %.15f, \"grad_norm\": %.15f, \"loss_scale\": 65536.0, \"state\": \"stable\", \"reason\": null}", n, loss, loss / 4)
      if (kind == "prose") {
        split("the model answers that a number is even when two divides it and so we add both sides", words)
        line = n % 10 ? "Response:" : sprintf("step %d loss %.4f", n, loss)
        while (n % 10 && length(line) < 200) line = line " " words[1 + int(rand() * 17)]
      }
      if (kind == "names") line = sprintf("[2025-01-01 10:00:00] step %d loss %.4f grad_norm %.4f sample /data/images/%s.jpg", n, loss, loss / 4, word(12))
      if (kind == "hashes") line = sprintf("[2025-01-01 10:00:00] request=%08x-%08x step=%d loss=%.4f lr=1.0e-04", rand() * 2 ^ 31, rand() * 2 ^ 31, n, loss)
      if (kind == "prompts") {
        for (line = "Write"; length(line) < 150;) line = line (rand() < 0.1 ? ", " : " ") (rand() < 0.05 ? int(rand() * 99) : word(2 + rand() * 7))
        line = sprintf("{\"step\": %d, \"prompt\": \"%s.\", \"loss\": %.4f, \"grad_norm\": %.4f}", n, line, loss, loss / 4)
      }
      print line
      size += length(line) + 1
    }
  }' >"$scratch/log"
}

echo "| Log | MB | explain, CPU s | explain, wall s | grep, CPU s | Ratio of CPU times | Memory, MB |"
for log in megatron:100 megatron:1000 deepspeed:1000 trainer:1000 script:1000 overflows:1000 \
  record:1000 csv:1000 json:1000 prose:1000 names:1000 hashes:1000 prompts:1000; do
  write_log "${log%:*}" "${log#*:}"
  read -r ours wall memory < <(measure "$tool" explain "$scratch/log")
  read -r theirs _ < <(measure grep -ciE 'overflow|loss' "$scratch/log")
  echo "| ${log/:/ | } | $ours | $wall | $theirs | $(awk "BEGIN { printf \"%.1f\", $ours / $theirs }") | $memory |"
done

echo "| Command | CPU seconds, wall seconds and MB |"
for copies in 10 100; do
  trace=tests/data/traces/transformer_lm.csv
  { cat "$trace" && for ((n = 1; n < copies; n++)); do tail -n +2 "$trace"; done; } >"$scratch/trace.csv"
  echo "| simulate, ${copies}0,000 steps | $(measure "$tool" simulate "$scratch/trace.csv") |"
done
echo "| audit of PyTorch | $(measure "$tool" audit -- .venv/bin/python -m scalekeeper.adapter torch) |"
