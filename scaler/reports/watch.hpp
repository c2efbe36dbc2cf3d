// Follows one optimizer's checks, and knows which warnings they call for.
#pragma once

#include <bit>
#include <cstdint>

#include "scaler/core.hpp"
#include "scaler/reports/trend.hpp"

namespace scalekeeper {

struct Watch {
  // Separate runs of skips among the last 64 checks. Healthy runs skip under 2% of their steps.
  static constexpr int stalling_from = 6;
  static constexpr int stalling_until = 1;

  DivergenceDetector trends;
  std::uint64_t skip_history = 0;  // A bit for each check after warmup, the latest lowest.
  bool stalling = false;
  bool below_one = false;
  std::int32_t bad_loss_memory = 0;  // Applied steps until `loss_not_finite` is withdrawn.

  void observe(const Record& check, const Policy& policy) {
    const Loss& loss = check.findings.loss;
    const bool applied = check.decision.apply();
    if (loss.status == LossStatus::finite && loss.count > 0) {
      trends.observe_loss(check.step, loss.sum / loss.count);
    }
    if (check.state_before != State::warmup) skip_history = (skip_history << 1) | (applied ? 0 : 1);
    const int runs = std::popcount(skip_history & ~(skip_history >> 1));
    stalling = runs >= stalling_from || (stalling && runs > stalling_until);
    if (!applied) return;
    trends.observe_norm(check.step, check.decision.grad_norm);
    bad_loss_memory = loss.bad() ? policy.excuse_steps : greater(bad_loss_memory - 1, 0);
    // A search passes below 1 for a few steps, so only a settled scale raises this.
    below_one = policy.scaling == Scaling::dynamic && check.exponent_before < 0 &&
                (below_one || check.state_before == State::stable);
  }

  [[nodiscard]] bool warns(Warning warning) const {
    if (warning == Warning::diverging) return trends.loss.alarmed || trends.log_norm.alarmed;
    if (warning == Warning::stalling) return stalling;
    return warning == Warning::scale_below_one ? below_one : bad_loss_memory > 0;
  }

  bool operator==(const Watch&) const = default;
};

}  // namespace scalekeeper
