// Where PyTorch's rule would have the scale, and how far from there the estimator may stray.
//
// This is what bounds the regret. An overflow at or below the baseline is one that PyTorch's rule
// has too, and those above it are rationed. So are steps below it that may flush gradients.
#pragma once

#include <cstdint>

#include "scaler/estimators/observation.hpp"

namespace scalekeeper::estimators {

struct Baseline {
  static constexpr std::int32_t growth_interval = 2000;
  static constexpr std::int32_t max_spare_skips = 6;
  // An octave flushes at most a third of a step's values. Each step earns 1, so these prices keep
  // the extra flushed share under 1.5%.
  static constexpr std::int32_t price_of_an_octave = 24;
  static constexpr std::int32_t price_of_everything = 3 * price_of_an_octave;
  static constexpr std::int32_t max_allowance = 1 << 16;

  std::int32_t exponent = 0;
  // Where growth alone would have taken it. It is lifted past this to undo incurable batches, and
  // then waits for PyTorch's rule to catch up.
  std::int32_t earned_exponent = 0;
  std::int32_t clean_steps = 0;
  std::int32_t spare_skips = max_spare_skips;  // For overflows above the baseline.
  std::int32_t allowance = 0;                  // For flushing below it.

  // Each spare skip that is spent halves the lead, and with none left there is no lead.
  [[nodiscard]] SCALEKEEPER_HD std::int32_t highest_exponent() const {
    return exponent + (1 << spare_skips) - 1;
  }

  SCALEKEEPER_HD void overflow_at(const Policy& policy, std::int32_t used) {
    if (used > exponent) {
      spare_skips = greater(spare_skips - 1, 0);
      return;
    }
    exponent = greater(exponent - 1, policy.min_exponent);
    clean_steps = 0;
  }

  // Takes a step with finite gradients.
  SCALEKEEPER_HD void observe(const Policy& policy, const Observation& seen) {
    clean_steps = (clean_steps + 1) % growth_interval;
    if (clean_steps == 0) {
      earned_exponent = lesser(earned_exponent + 1, policy.max_exponent);
      if (exponent < earned_exponent) ++exponent;
    }
    if (!seen.all_zero()) allowance = lesser(allowance + 1, +max_allowance);
  }

  // Returns false if the allowance did not cover it.
  SCALEKEEPER_HD bool pay_for_flushing_at(std::int32_t used) {
    const std::int32_t left =
        allowance - clamped((exponent - used) * price_of_an_octave, 0, +price_of_everything);
    allowance = greater(left, 0);
    return left >= 0;
  }

  [[nodiscard]] SCALEKEEPER_HD bool affords_flushing_all_for(std::int32_t steps) const {
    return allowance >= steps * price_of_everything;
  }

  SCALEKEEPER_HD void allow_flushing_all_for(std::int32_t steps) {
    allowance = clamped(steps * price_of_everything, allowance, +max_allowance);
  }

  bool operator==(const Baseline&) const = default;
};

}  // namespace scalekeeper::estimators
