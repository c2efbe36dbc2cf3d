// Every stored field, with its name and range. One list serves writing and reading.
//
// An archive has `field(name, value[, low], high)`, `field(name, value)` for a value whose whole
// type is valid, `group(name, value)` for a struct, and `list(name, array, count)`.
// A released name or meaning never changes without a new version and a migration.
#pragma once

#include <cfloat>

#include "scaler/checkpoint.hpp"

namespace scalekeeper::fields {

using estimators::no_exponent;
using estimators::no_level;

// Far enough from 2^64 to count on.
inline constexpr std::uint64_t step_limit = std::uint64_t{1} << 62;
inline constexpr double loss_limit = 1e100;

void describe(auto& archive, Census& census) {
  archive.field("positive_inf", census.positive_inf);
  archive.field("negative_inf", census.negative_inf);
  archive.field("nan", census.nan);
  archive.field("overflowing", census.overflowing);
  archive.field("sum_squares", census.sum_squares, 0.0, DBL_MAX);
  archive.field("max_abs", census.max_abs, 0.0F, FLT_MAX);
  archive.field("first_rank", census.first.rank);
  archive.field("first_tensor", census.first.tensor);
  archive.field("first_index", census.first.index);
}

void describe(auto& archive, Findings& findings) {
  archive.group("census", findings.census);
  archive.field("loss_sum", findings.loss.sum, -1e60, 1e60);
  archive.field("loss_count", findings.loss.count);
  archive.field("loss_rank", findings.loss.rank);
  archive.field("loss_status", findings.loss.status, LossStatus::nan);
  archive.field("ranks", findings.ranks);
  archive.field("measured", findings.measured);
  archive.field("flagged", findings.flagged);
  archive.field("unscaled", findings.unscaled);
  archive.field("finite_before_reduction", findings.finite_before_reduction);
  archive.field("loss_is_local", findings.loss_is_local);
  archive.field("never_cleared", findings.never_cleared);
}

// A check never moves the scale, so it has one exponent. Its norm follows from its findings.
void describe(auto& archive, Journal::Entry& check) {
  Record& record = check.record;
  archive.field("step", record.step);
  archive.field("state_before", record.state_before, State::stable);
  archive.field("exponent", record.exponent_before, -exponent_limit, exponent_limit);
  archive.field("hysteresis_left", record.hysteresis_left, 0, count_limit);
  archive.field("optimizer", record.optimizer, max_optimizers - 1);
  archive.field("strikes", record.strikes, count_limit);
  archive.field("action", record.decision.action, Action::failed);
  archive.field("reason", record.decision.reason, Reason::reduction_overflow);
  archive.field("cause", record.decision.cause, Cause::reduction_overflow);
  archive.group("findings", record.findings);
  archive.field("offender", check.offender);
  record.exponent_after = record.exponent_before;
  record.decision.grad_norm = gradient_norm(record.findings, power_of_two(-record.exponent_before));
}

void describe(auto& archive, LossHistory& history) {
  archive.field("lowest", history.lowest, -loss_limit, loss_limit);
  archive.field("crest", history.crest, -loss_limit, loss_limit);
  archive.field("earlier", history.earlier, -loss_limit, loss_limit);
  archive.field("wanders", history.wanders);
}

void describe(auto& archive, Trend& trend) {
  archive.field("samples", trend.samples, Pace{}.learn);
  archive.field("level", trend.level, -loss_limit, loss_limit);
  archive.field("usual", trend.usual, -loss_limit, loss_limit);
  archive.field("highest", trend.highest, -loss_limit, loss_limit);
  archive.field("last", trend.last, -loss_limit, loss_limit);
  archive.field("spread", trend.spread, -loss_limit, loss_limit);
  archive.field("now", trend.now, -loss_limit, loss_limit);
  archive.field("score", trend.score, Pace{}.sustain);
  archive.field("since_step", trend.since_step);
  archive.field("alarmed", trend.alarmed);
}

void describe(auto& archive, estimators::ClippingDetector& clipping) {
  archive.field("norm", clipping.norm, no_level, -no_level);
  archive.field("peak", clipping.peak, no_level, -no_level);
  archive.field("exponent", clipping.exponent, -exponent_limit, exponent_limit);
  archive.field("matches", clipping.matches, estimators::ClippingDetector::matches_needed);
}

void describe(auto& archive, SkipTally& skips) {
  archive.field("history", skips.history);
  archive.field("checks_since_skip", skips.checks_since_skip, count_limit);
  archive.field("usual_gap", skips.usual_gap, count_limit);
  archive.field("incurable_runs", skips.incurable_runs, SkipTally::incurable_runs_to_warn);
  archive.field("excess_overflows", skips.excess_overflows, SkipTally::excess_overflows_to_warn);
  archive.field("checks_since_forgiving", skips.checks_since_forgiving, count_limit);
  archive.field("stalling", skips.stalling);
  archive.field("count", skips.repeats.count, step_limit);
  archive.field("since_step", skips.repeats.since_step);
  archive.field("topics_told", skips.topics_told);
}

void describe(auto& archive, Watch& watch) {
  archive.group("loss", watch.trends.loss);
  archive.group("log_norm", watch.trends.log_norm);
  archive.group("loss_history", watch.trends.history);
  archive.field("began_at_zero", watch.trends.began_at_zero);
  archive.group("skips", watch.skips);
  archive.group("clipping", watch.clipping);
  archive.field("below_one", watch.below_one);
  archive.field("bad_loss_memory", watch.bad_loss_memory, count_limit);
}

void describe(auto& archive, std::int32_t& strikes) {
  archive.field("strikes", strikes, count_limit);
}

void describe(auto& archive, machine::Memory& memory) {
  archive.field("exponent", memory.exponent, -exponent_limit, exponent_limit);
  archive.field("hysteresis_left", memory.hysteresis_left, 1, count_limit);
  archive.field("calm_steps", memory.calm_steps, count_limit);
  archive.field("excuse_steps", memory.excuse_steps, Policy{}.excuse_steps + 1);
  archive.field("descent_start", memory.descent_start, -exponent_limit, exponent_limit);
  archive.field("repairs", memory.repairs, Policy{}.max_repairs);
  archive.field("backed_off", memory.backed_off);
  archive.field("outcome", memory.outcome, machine::Outcome::overflowed);
  archive.field("reason", memory.reason, Reason::reduction_overflow);
  archive.field("cause", memory.cause, Cause::reduction_overflow);
  archive.field("descending", memory.descending);
  archive.field("blocks_growth", memory.blocks_growth);
  archive.field("had_vanished", memory.had_vanished);
}

void describe(auto& archive, estimators::Summary& summary) {
  archive.field("measured", summary.measured);
  archive.field("bad_loss", summary.bad_loss);
  archive.field("peak", summary.peak, 0.0F, FLT_MAX);
  archive.field("norm", summary.norm, 0.0F, FLT_MAX);
}

void describe(auto& archive, estimators::Headroom& headroom) {
  archive.field("envelope", headroom.envelope, no_level, -no_level);
  archive.field("limit", headroom.limit, 2 * no_level, estimators::fp16_limit);
  archive.field("proven", headroom.proven, no_level, estimators::fp16_limit);
  archive.field("samples", headroom.samples, estimators::Headroom::first_samples);
}

void describe(auto& archive, estimators::Baseline& baseline) {
  using estimators::Baseline;
  archive.field("exponent", baseline.exponent, -no_exponent, no_exponent);
  archive.field("earned_exponent", baseline.earned_exponent, -no_exponent, no_exponent);
  archive.field("clean_steps", baseline.clean_steps, Baseline::growth_interval);
  archive.field("spare_skips", baseline.spare_skips, Baseline::max_spare_skips);
  archive.field("allowance", baseline.allowance, Baseline::max_allowance);
}

void describe(auto& archive, estimators::Incurable& incurable) {
  using estimators::Incurable;
  archive.field("runs", incurable.runs, Incurable::max_runs);
  archive.field("highest_served", incurable.highest_served, -no_exponent, no_exponent);
  archive.field("excused", incurable.excused, Incurable::excused_per_run * Incurable::max_runs);
  archive.field("flushed", incurable.flushed);
  archive.field("testing", incurable.testing);
}

void describe(auto& archive, estimators::Measured& measured) {
  using estimators::Measured;
  archive.group("headroom", measured.headroom);
  archive.group("baseline", measured.baseline);
  archive.group("incurable", measured.incurable);
  archive.group("clipping", measured.clipping);
  archive.field("overflows_in_a_row", measured.overflows_in_a_row, Measured::max_drop);
  archive.field("steps_since_overflow", measured.steps_since_overflow, Measured::max_steps_counted);
  archive.field("flushing_steps", measured.flushing_steps, Measured::probe_after);
  archive.field("blamed_exponent", measured.blamed_exponent, -no_exponent, no_exponent);
  archive.field("last_finite_exponent", measured.last_finite_exponent, -no_exponent, no_exponent);
  archive.field("peak_misleads", measured.peak_misleads);
  archive.field("descend_slowly", measured.descend_slowly);
}

void describe(auto& archive, Snapshot& snapshot) {
  auto& [core, journal] = snapshot;
  archive.field("state", core.state, State::failed);
  archive.field("steps", core.steps, step_limit);
  archive.field("skips", core.skips, step_limit);
  archive.group("summary", core.summary);
  archive.group("machine", core.memory);
  archive.group("measured", core.measured);
  archive.field("clean_steps", core.classic.clean_steps, count_limit);
  archive.field("optimizers", journal.optimizers, 1U, max_optimizers);
  archive.field("check_count", journal.check_count, journal.optimizers);
  archive.list("strikes", core.memory.strikes, journal.optimizers);
  archive.list("watches", journal.watches, journal.optimizers);
  archive.list("checks", journal.checks, journal.check_count);
  if (core.state == State::failed) archive.group("failure", journal.failure);
}

}  // namespace scalekeeper::fields
