#!/usr/bin/env bash
# The command line's output and exit statuses.
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"

tool=$bin/scalekeeper
traces=$source_dir/tests/data/traces

expect 0 'plain +pytorch +49 +3.31%' "$tool" simulate "$traces"/*.csv --plot all.svg
grep -q 'transformer_lm (plain)' all.svg || fail "the plot lacks a panel"
expect 0 '"skipped_steps": 22' "$tool" simulate --json --variant plain "$traces/gru_seq2seq_sum.csv"

echo '{"fp16": {"enabled": true, "min_loss_scale": 1}}' >floor.json
expect 1 'fails on gru_seq2seq_sum.csv \(stuck_at_floor\)' \
  "$tool" simulate --deepspeed-config floor.json "$traces/gru_seq2seq_sum.csv"

sed '3s/,/,x/' "$traces/mlp_batch2.csv" >bad.csv
expect 2 'bad.csv: line 3: loss is "x' "$tool" simulate bad.csv
expect 2 'missing.csv: No such file' "$tool" simulate missing.csv
expect 2 'must end in .svg' "$tool" simulate --plot bad.csv "$traces/mlp_batch2.csv"
expect 2 'subcommand is required' "$tool"

logs=$source_dir/tests/data/logs
expect 0 '^healthy: This is normal' "$tool" explain "$logs/ds_new_hysteresis_sawtooth.log"
expect 1 'would have stopped by step [0-9]+' "$tool" explain "$logs/ds_bf16_silent_skips.log"
expect 1 '^nonfinite_loss: ' "$tool" explain --plot run.svg "$logs/ds_old_pipeline_nan_loss.log"
grep -q 'skipped step' run.svg || fail "the plot lacks its skips"
expect 1 '"final_scale": null' "$tool" explain --json - <"$logs/ds_bf16_silent_skips.log"
expect 2 '^Next time: Log the loss' "$tool" explain - </dev/null
expect 1 '^stalling: ' "$tool" explain "$logs/more/record_most_steps_skipped.jsonl"
expect 1 '^In .*kohya_avr_loss_nan.log:' "$tool" explain --plot two.svg "$logs/more/lightning_bar_trains.log" "$logs/more/kohya_avr_loss_nan.log"
grep -q 'loss not finite' two.svg || fail "the plot is not of the file that decides"
# shellcheck disable=SC2016
expect 2 'standard output: No space left' sh -c '"$0" explain "$1" >/dev/full' "$tool" "$logs/more/kohya_trains.log"
ln -s /dev/full full.svg
expect 2 'full.svg: No space left' "$tool" explain --plot full.svg "$logs/more/kohya_trains.log"
expect 2 'binary file' "$tool" explain "$tool"
gzip -c "$logs/megatron_loss_climbs.log" >log.gz
expect 2 'binary file' "$tool" explain log.gz
head -c 2000000 /dev/zero | tr '\0' x >long.log
expect 2 'line 1 is longer than the limit' "$tool" explain long.log
