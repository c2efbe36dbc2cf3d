// What an estimator is shown at the end of a step.
#pragma once

#include <cstdint>

#include "scaler/machine/memory.hpp"

namespace scalekeeper::estimators {

struct Observation {
  machine::Outcome outcome;
  std::int32_t exponent;  // Of the scale that the step used.
  bool warmup;
  bool measured;  // Every check came with a census.
  float peak;     // The largest finite scaled magnitude among them.
};

}  // namespace scalekeeper::estimators
