// Follows one optimizer's checks, and knows which warnings they call for.
#pragma once

#include <cstdint>

#include "scaler/core.hpp"
#include "scaler/reports/skip_tally.hpp"
#include "scaler/reports/trend.hpp"

namespace scalekeeper {

struct Watch {
  DivergenceDetector trends;
  SkipTally skips;
  estimators::ClippingDetector clipping;
  bool below_one = false;
  std::int32_t bad_loss_memory = 0;  // Applied steps until `loss_not_finite` is withdrawn.

  void observe(const Record& check, const Policy& policy, bool several_optimizers) {
    const Loss& loss = check.findings.loss;
    if (loss.status == LossStatus::finite && loss.count > 0) {
      trends.observe_loss(check.step, loss.sum / loss.count, {.contested = several_optimizers});
    }
    skips.observe(check, policy);
    if (!check.decision.apply()) return;
    trends.observe_norm(check.step, check.decision.grad_norm, {.contested = several_optimizers});
    estimators::Summary gradients;
    gradients.add(check.findings);
    clipping.observe(gradients, check.exponent_before);
    bad_loss_memory = loss.bad() ? policy.excuse_steps : greater(bad_loss_memory - 1, 0);
    // A search passes below 1 for a few steps, so only a settled scale raises this.
    below_one = policy.scaling == Scaling::dynamic && check.exponent_before < 0 &&
                (below_one || check.state_before == State::stable);
  }

  [[nodiscard]] bool warns(Warning warning) const {
    switch (warning) {
      case Warning::diverging:
        return trends.divergence().has_value();
      case Warning::stalling:
        return skips.stalling;
      case Warning::scale_below_one:
        return below_one;
      case Warning::clipped_while_scaled:
        return clipping.detected();
      case Warning::loss_not_finite:
        break;
    }
    return bad_loss_memory > 0;
  }

  bool operator==(const Watch&) const = default;
};

}  // namespace scalekeeper
