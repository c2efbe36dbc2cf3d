// The rule `no_regret`: a scaler beside PyTorch's rule, on the same workload.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "properties/regret/workload.hpp"
#include "scalekeeper/decision.hpp"
#include "scalekeeper/evidence.hpp"

namespace scalekeeper::properties {

struct Outcome {
  std::int64_t lost = 0;  // Batches that were not applied, though some scale would have served.
  double flushed = 0;     // The mean share of values that rounded to zero, over applied steps.
  bool failed = false;
};

// The evidence that a backward pass at `scale` leaves.
Evidence evidence_of(const Load& load, double scale);

// The share of the fp16 gradients that round to zero.
double flushed_share(const Load& load, double scale);

// `scaler` has `scale()`, and `step(evidence)` which returns a Decision.
Outcome run(std::span<const Load> loads, auto scaler) {
  Outcome outcome;
  std::int64_t applied = 0;
  for (const Load& load : loads) {
    const double scale = scaler.scale();
    const Decision decision = scaler.step(evidence_of(load, scale));
    outcome.failed = decision.action == Action::failed;
    outcome.lost += !decision.apply() && !std::isnan(load.largest) ? 1 : 0;
    if (decision.apply() && load.largest > 0) {
      outcome.flushed += flushed_share(load, scale);
      ++applied;
    }
  }
  if (applied > 0) outcome.flushed /= static_cast<double>(applied);
  return outcome;
}

// How `ours` breaks the rule on these loads. Empty if it does not.
std::string regret_of(const Outcome& ours, std::span<const Load> loads);

// The same for a Scaler with the default config.
std::string regret_of(const Workload& workload);

}  // namespace scalekeeper::properties
