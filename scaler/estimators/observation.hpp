// What an estimator is shown at the end of a step.
#pragma once

#include <cfloat>
#include <cstdint>

#include "scalekeeper/evidence.hpp"
#include "scaler/estimators/level.hpp"
#include "scaler/machine/memory.hpp"

namespace scalekeeper::estimators {

// What the checks of one step found, in scaled gradients.
struct Summary {
  bool measured = true;  // Every check came with a census.
  bool bad_loss = false;
  float peak = 0;  // The largest finite magnitude.
  float norm = 0;  // The largest of the optimizers' norms.

  SCALEKEEPER_HD void add(const Findings& findings) {
    measured = measured && findings.measured;
    bad_loss = bad_loss || (findings.loss.bad() && !findings.loss_is_local);
    peak = greater(peak, findings.census.max_abs);
    norm = greater(norm, static_cast<float>(lesser<double>(findings.census.norm(), FLT_MAX)));
  }

  [[nodiscard]] SCALEKEEPER_HD Level peak_level() const {
    return measured ? level_of(peak) : no_level;
  }

  [[nodiscard]] SCALEKEEPER_HD bool all_zero() const { return measured && peak == 0; }

  // A finite value past fp16's range was never held in fp16, and hides those that were.
  [[nodiscard]] SCALEKEEPER_HD bool shows_range() const {
    return peak_level() != no_level && peak_level() < fp16_limit;
  }

  // Whether many gradients may have rounded to zero. A value that makes up the whole norm may be an
  // fp32 parameter's, and says nothing of the others.
  [[nodiscard]] SCALEKEEPER_HD bool may_flush() const {
    return !shows_range() || peak_level() < flushing_level || level_of(norm) - peak_level() < 2;
  }

  bool operator==(const Summary&) const = default;
};

struct Observation : Summary {
  machine::Outcome outcome;
  std::int32_t exponent;  // Of the scale that the step used.
  bool warmup;
};

}  // namespace scalekeeper::estimators
