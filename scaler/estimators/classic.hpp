// The rule of PyTorch, DeepSpeed and Megatron: back off on overflow, and grow on a timer.
#pragma once

#include "scaler/estimators/observation.hpp"

namespace scalekeeper::estimators {

struct Classic {
  std::int32_t clean_steps = 0;  // Since the last overflow or growth.

  SCALEKEEPER_HD std::int32_t propose(const Policy& policy, const Observation& seen) {
    if (seen.outcome == machine::Outcome::overflowed) {
      clean_steps = 0;
      return seen.exponent - policy.backoff_octaves;
    }
    if (seen.outcome != machine::Outcome::applied) return seen.exponent;
    if (++clean_steps < policy.growth_interval) return seen.exponent;
    clean_steps = 0;
    return seen.exponent + policy.growth_octaves;
  }

  bool operator==(const Classic&) const = default;
};

}  // namespace scalekeeper::estimators
