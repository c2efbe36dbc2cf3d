// What the checks of the rules have in common.
#pragma once

#include <fmt/core.h>

#include <cfloat>
#include <cmath>
#include <utility>

#include "scalekeeper/properties/rules.hpp"

namespace scalekeeper::properties {

// Walks a history, counting the cases and keeping the first violation.
class Judge {
 public:
  template <class... Values>
  void expect(bool holds, fmt::format_string<Values...> otherwise, Values&&... values) {
    ++verdict_.cases;
    if (holds || verdict_.violation) return;
    verdict_.violation = {step_, fmt::format(otherwise, std::forward<Values>(values)...)};
  }

  // Calls `visit(step)` for each step, up to the first violation.
  Verdict each_step(const History& history, const auto& visit) {
    for (step_ = 1; step_ <= history.steps.size() && !verdict_.violation; ++step_) {
      visit(history.steps[step_ - 1]);
    }
    return verdict_;
  }

  // Calls `visit(step, check)` for each check.
  Verdict each_check(const History& history, const auto& visit) {
    return each_step(history, [&](const Step& step) {
      for (const Check& check : step.checks) visit(step, check);
    });
  }

  [[nodiscard]] std::size_t index() const { return step_ - 1; }

 private:
  std::size_t step_ = 0;
  Verdict verdict_;
};

// The gradient is not finite in fp32 after unscaling.
inline bool overflows(const Check& check) { return !(std::abs(check.gradient) <= FLT_MAX); }
inline bool skipped(const Check& check) { return !check.applied && !check.stopped; }
inline bool bad_loss(const Check& check) { return check.batch.loss > LossStatus::finite; }

Verdict reports_tell_the_truth(const Trial& trial);

}  // namespace scalekeeper::properties
