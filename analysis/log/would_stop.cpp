#include "analysis/log/would_stop.hpp"

#include <algorithm>
#include <cmath>

#include "scalekeeper/scaler.hpp"
#include "scaler/policy.hpp"

namespace scalekeeper::analysis {
namespace {

// No descent to the floor and wait at it takes longer.
constexpr std::uint64_t longest_wait = 400;

Config config_for(const Run& run, const FinalTrouble::Start& start) {
  Config config;
  config.on_failure = OnFailure::return_decision;
  if (run.dynamic == false || (!run.dynamic && start.trained)) {
    config.scaling = Scaling::none;
    return config;
  }
  const double highest = std::ldexp(1, Policy{}.max_exponent);
  const bool met_floor = run.final_burst.incurable.count > 0 && run.scale;
  const double floor =
      std::clamp(run.floor.value_or(met_floor ? *run.scale : 0), lowest_useful_scale, highest);
  config.min_scale = std::exp2(std::ceil(std::log2(floor)));
  // The scale must not grow in the applied step that ends the warmup.
  if (start.scale)
    config.init_scale = config.max_scale =
        std::exp2(std::ceil(std::log2(std::clamp(*start.scale, *config.min_scale, highest))));
  return config;
}

// The step, from 1, at which the scaler fails if no gradients are finite from now on, and no loss
// after the first `finite_losses`.
std::uint64_t steps_until_failure(const Run& run, const FinalTrouble::Start& start,
                                  std::uint64_t finite_losses) {
  Scaler scaler(config_for(run, start), nullptr);
  if (start.trained) (void)scaler.step(Evidence::of_flag(false, 1));
  std::uint64_t step = 1;
  while (step < longest_wait &&
         scaler.step(Evidence::of_flag(true, step <= finite_losses ? 1 : NAN)).action !=
             Action::failed)
    ++step;
  return step;
}

}  // namespace

void FinalTrouble::Streak::add(const Position& at, std::uint64_t count, bool are_samples,
                               const Start& now) {
  if (marks.empty()) start = now;
  if (steps() >= longest_wait) return;
  if (are_samples && !marks.empty() && marks.back().at.step && at.step > marks.back().at.step)
    count = std::max(count, *at.step - *marks.back().at.step);
  marks.push_back({steps() + count, at});
}

std::optional<Position> FinalTrouble::Streak::position_of(std::uint64_t step) const {
  const auto mark = std::ranges::lower_bound(marks, step, {}, &Mark::steps);
  if (mark == marks.end()) return std::nullopt;
  Position at = mark->at;
  if (at.step) *at.step -= std::min(*at.step, mark->steps - step);
  return at;
}

void FinalTrouble::add_skips(const Position& at, std::uint64_t count, bool are_samples,
                             const Start& start) {
  skips_.add(at, count, are_samples, start);
}

void FinalTrouble::add_bad_losses(const Position& at, std::uint64_t count, const Start& start) {
  if (bad_losses_.marks.empty()) {
    // A skip is reported before the line with its loss, or in it.
    const bool has_its_skips = !skips_.marks.empty() && skips_.marks.back().at.step >= at.step;
    skips_before_bad_losses_ =
        skips_.steps() - (has_its_skips ? std::min(count, skips_.steps()) : 0);
  }
  bad_losses_.add(at, count, /*are_samples=*/true, start);
}

void FinalTrouble::end_skips() {
  skips_.marks.clear();
  skips_before_bad_losses_ = 0;
}

std::optional<Position> FinalTrouble::would_stop(const Run& run) const {
  const bool has_bad_losses = !bad_losses_.marks.empty();
  if (skips_.steps() > 0) {
    const std::uint64_t finite = has_bad_losses ? skips_before_bad_losses_ : longest_wait;
    if (const auto at = skips_.position_of(steps_until_failure(run, skips_.start, finite)))
      return at;
  }
  if (!has_bad_losses) return std::nullopt;
  return bad_losses_.position_of(steps_until_failure(run, bad_losses_.start, 0));
}

}  // namespace scalekeeper::analysis
