#include "analysis/log/evaluations.hpp"

#include <fmt/format.h>

#include <cmath>
#include <string>
#include <utility>

#include "analysis/log/quotes.hpp"

namespace scalekeeper::analysis {
namespace {

constexpr std::uint64_t fewest_repeats = 4;

}  // namespace

void Evaluations::add(const Event& record, const Position& at, std::uint64_t losses_before) {
  const double loss = record[Field::eval_loss];
  const bool is_new = std::exchange(losses_before_, losses_before) != losses_before;
  if (!std::isfinite(loss)) {
    not_finite_ = {at, std::string(record.text.substr(0, longest_quote + 1))};
  } else if (is_new) {
    not_finite_.reset();
  }
  if (!is_new) return;
  may_be_stale_ = record.has(Field::loss) && record.has_counter();
  if (std::exchange(loss_, loss) == loss) {
    repeats_.add();
  } else {
    repeats_.end();
    ++changes_;
  }
}

std::optional<double> Evaluations::frozen_loss() const {
  // It takes a few values to learn how long each one stays on show.
  if (!repeats_.is_unusual(fewest_repeats) || (may_be_stale_ && changes_ < 3)) return std::nullopt;
  const bool has_three_digits = fmt::format("{:.2g}", loss_) != fmt::format("{:.9g}", loss_);
  return has_three_digits ? std::optional(loss_) : std::nullopt;
}

}  // namespace scalekeeper::analysis
