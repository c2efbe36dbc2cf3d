// The default policy of the first release, on one optimizer with a census. It is kept as a scaler
// with known regret, which the search must be able to find.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "scalekeeper/decision.hpp"
#include "scalekeeper/evidence.hpp"
#include "scaler/estimators/level.hpp"

namespace scalekeeper::properties {

class FirstPolicy {
 public:
  [[nodiscard]] double scale() const { return std::ldexp(1, exponent_); }

  Decision step(const Evidence& evidence) {
    if (strikes_ >= patience) return {.action = Action::failed};
    const Findings& found = evidence.findings;
    if (found.census.offenders() > 0) {
      const bool loss_explains = found.loss.bad() && !warmup_;
      if (loss_explains || exponent_ == lowest) {
        ++strikes_;
      } else {
        descending_ = true;
      }
      if (!loss_explains) exponent_ = std::max(std::min(after_overflow(), exponent_ - 1), lowest);
      return {.action = strikes_ >= patience ? Action::failed : Action::skip};
    }
    if (std::exchange(descending_, false) && found.census.max_abs < 0x1p-14F) {
      too_low_ = exponent_;
      exponent_ = std::clamp(ceiling_, exponent_, highest);
      return {.action = ++strikes_ >= patience ? Action::failed : Action::skip};
    }
    exponent_ = std::clamp(after_applied(found.census.max_abs), lowest, highest);
    strikes_ = 0;
    warmup_ = false;
    return {.action = Action::apply};
  }

 private:
  static constexpr int patience = 8;
  static constexpr int lowest = -16;
  static constexpr int highest = 32;
  static constexpr int no_floor = -estimators::no_exponent;
  static constexpr Level margin = 5 * octave / 4;

  int after_overflow() {
    const bool first = overflows_ == 0;
    const bool probe_failed = first && exponent_ > last_applied_;
    const int drop = warmup_ ? 12 : std::min(1 << overflows_, 12);
    surprised_ = first && !probe_failed && !warmup_;
    overflows_ = std::min(overflows_ + 1, 12);
    initial_floor_ = no_floor;
    waited_ = 0;
    if (first) ceiling_ = exponent_ - 1;
    if (first && !warmup_) wait_ = std::min(wait_ * 8, 4096);
    return probe_failed ? last_applied_
                        : std::max(exponent_ - drop, (exponent_ + too_low_ + 1) >> 1);
  }

  int after_applied(float peak) {
    const bool after_burst = std::exchange(overflows_, 0) > 1 && !warmup_;
    if (std::exchange(surprised_, false) && proven_ != estimators::no_level)
      edge_ = std::min(edge_, proven_);
    too_low_ = no_floor;
    last_applied_ = exponent_;
    if (peak == 0) return exponent_;

    const Level level = estimators::level_of(peak);
    const bool blind = steps_past_fp16_ >= 8;
    follow(level);
    lift_ceiling();
    const int reach =
        std::max(exponent_, after_burst ? ceiling_ : std::min(ceiling_, exponent_ + 1));
    if (blind) return reach;
    const Level room = edge_ - margin - envelope_ - (exponent_ * octave);
    if (room < 0 && steps_without_lowering_ == 0)
      return std::max(exponent_ + estimators::octaves_in(room),
                      std::min(exponent_, initial_floor_));
    const Level spare = std::min(room, edge_ - margin - level) - (octave / 4);
    return std::clamp(exponent_ + estimators::octaves_in(spare), exponent_, reach);
  }

  void follow(Level level) {
    const Level unscaled = level - (exponent_ * octave);
    const bool past_fp16 = level >= estimators::fp16_limit;
    envelope_ = envelope_ == estimators::no_level
                    ? unscaled
                    : std::clamp(unscaled, envelope_ - 2, envelope_ + (octave / 4));
    steps_without_lowering_ = past_fp16 ? 4096 : std::max(steps_without_lowering_ - 1, 0);
    steps_past_fp16_ = std::clamp(steps_past_fp16_ + (past_fp16 ? 1 : -1), 0, 20);
    proven_ = std::clamp(level, proven_, estimators::fp16_limit);
    edge_ = std::clamp(edge_ + 1, proven_, estimators::fp16_limit);
  }

  void lift_ceiling() {
    const int unit_peak_exponent = -estimators::octaves_in(envelope_);
    if (++waited_ < (ceiling_ < unit_peak_exponent ? 32 : wait_)) return;
    ceiling_ = std::min(std::max(ceiling_ + 1, unit_peak_exponent), exponent_limit);
    wait_ = std::max(wait_ / 2, 32);
    waited_ = 0;
  }

  int exponent_ = 16;
  int strikes_ = 0;
  bool warmup_ = true;
  bool descending_ = false;
  bool surprised_ = false;
  Level envelope_ = estimators::no_level;
  Level proven_ = estimators::no_level;
  Level edge_ = estimators::fp16_limit;
  int ceiling_ = exponent_limit;
  int wait_ = 32;
  int waited_ = 0;
  int steps_without_lowering_ = 0;
  int steps_past_fp16_ = 0;
  int initial_floor_ = 16;
  int last_applied_ = exponent_limit;
  int overflows_ = 0;
  int too_low_ = no_floor;
};

}  // namespace scalekeeper::properties
