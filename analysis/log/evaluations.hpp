// What a run's evaluations show. They can cast doubt on its health, but never decide that it
// failed.
#pragma once

#include <cstdint>
#include <optional>

#include "analysis/log/position.hpp"
#include "analysis/log/recent.hpp"

namespace scalekeeper::analysis {

class Evaluations {
 public:
  // `record` has an evaluation loss. Those with no training loss between them are one evaluation,
  // of several batches or data sets.
  void add(const Event& record, const Position& at, std::uint64_t losses_before);

  // The line in which the last evaluation is NaN or Inf.
  [[nodiscard]] const std::optional<Quote>& not_finite() const { return not_finite_; }

  // The loss that the last few evaluations all gave, if rounding does not explain that.
  [[nodiscard]] std::optional<double> frozen_loss() const;

 private:
  std::optional<Quote> not_finite_;
  std::optional<std::uint64_t> losses_before_;
  double loss_ = 0;  // The first of the latest evaluation.
  InARow repeats_;
  std::uint64_t changes_ = 0;
  bool may_be_stale_ = false;  // The line of each step shows the latest evaluation.
};

}  // namespace scalekeeper::analysis
