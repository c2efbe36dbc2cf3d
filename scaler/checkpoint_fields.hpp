// Every stored field, with its name and range. One list serves writing and reading.
//
// An archive has `field(name, value[, low], high)`, `field(name, value)` for a value whose whole
// type is valid, `group(name, value)` for a struct, and `list(name, array, count)`.
// A released name or meaning never changes without a new version and a migration.
#pragma once

#include <cfloat>

#include "scaler/checkpoint.hpp"

namespace scalekeeper::fields {

// Far enough from 2^64 to count on.
inline constexpr std::uint64_t step_limit = std::uint64_t{1} << 62;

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

void describe(auto& archive, Trend& trend) {
  constexpr double limit = 1e100;
  archive.field("samples", trend.samples, Pace{}.learn);
  archive.field("level", trend.level, -limit, limit);
  archive.field("usual", trend.usual, -limit, limit);
  archive.field("highest", trend.highest, -limit, limit);
  archive.field("last", trend.last, -limit, limit);
  archive.field("spread", trend.spread, -limit, limit);
  archive.field("now", trend.now, -limit, limit);
  archive.field("score", trend.score, Pace{}.sustain);
  archive.field("since_step", trend.since_step);
  archive.field("alarmed", trend.alarmed);
}

void describe(auto& archive, Watch& watch) {
  archive.group("loss", watch.trends.loss);
  archive.group("log_norm", watch.trends.log_norm);
  archive.field("skip_history", watch.skip_history);
  archive.field("stalling", watch.stalling);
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
  archive.field("owed", memory.owed);
}

void describe(auto& archive, estimators::Measured& measured) {
  using estimators::Measured;
  using estimators::no_level;
  archive.field("envelope", measured.envelope, no_level, -no_level);
  archive.field("proven", measured.proven, no_level, Measured::fp16_edge);
  archive.field("edge", measured.edge, no_level, Measured::fp16_edge);
  archive.field("ceiling", measured.ceiling, Measured::no_floor, exponent_limit);
  archive.field("wait", measured.wait, Measured::min_wait, Measured::max_wait);
  archive.field("waited", measured.waited, Measured::max_wait);
  archive.field("doubt", measured.doubt, Measured::max_wait);
  archive.field("excess", measured.excess, Measured::max_excess);
  archive.field("guarded", measured.guarded, Measured::no_floor, exponent_limit);
  archive.field("last_applied", measured.last_applied, -exponent_limit, exponent_limit);
  archive.field("overflows", measured.overflows, Measured::max_drop);
  archive.field("too_low", measured.too_low, Measured::no_floor, exponent_limit);
  archive.field("surprised", measured.surprised);
}

void describe(auto& archive, Snapshot& snapshot) {
  auto& [core, journal] = snapshot;
  archive.field("state", core.state, State::failed);
  archive.field("steps", core.steps, step_limit);
  archive.field("skips", core.skips, step_limit);
  archive.field("all_measured", core.all_measured);
  archive.field("peak", core.peak, 0.0F, FLT_MAX);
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
