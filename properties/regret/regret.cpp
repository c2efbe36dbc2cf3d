#include "properties/regret/regret.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "scalekeeper/scaler.hpp"

namespace scalekeeper::properties {
namespace {

// torch.amp.GradScaler with its defaults. It has no bounds, and shares no code with the scaler.
struct PyTorchRule {
  static constexpr int growth_interval = 2000;

  float current = 0x1p16;
  int clean_steps = 0;
  bool has_overflowed = false;
  bool just_regrown = false;  // Its last move was a growth, some time after an overflow.

  [[nodiscard]] double scale() const { return current; }

  Decision step(const Evidence& evidence) {
    const bool overflow = evidence.findings.census.offenders() > 0;
    has_overflowed = has_overflowed || overflow;
    clean_steps = overflow ? 0 : (clean_steps + 1) % growth_interval;
    if (clean_steps == 0) {
      current *= overflow ? 0.5F : 2;
      just_regrown = has_overflowed && !overflow;
    }
    return {.action = overflow ? Action::skip : Action::apply};
  }
};

// What PyTorch's rule would flush within our bounds, if each growth after an overflow came one
// interval later. No other scaler can know when its last overflow was, and so when it grows.
double flushed_with_late_growth(std::span<const Load> loads) {
  PyTorchRule rule;
  double flushed = 0;
  int applied = 0;
  for (const Load& load : loads) {
    const double late_scale = std::min(rule.scale() / (rule.just_regrown ? 2 : 1), 0x1p32);
    if (!rule.step(evidence_of(load, rule.scale())).apply() || load.largest == 0) continue;
    flushed += flushed_share(load, late_scale);
    ++applied;
  }
  return flushed / std::max(applied, 1);
}

bool is_incurable(const Load& load) { return std::isnan(load.largest); }

// The steps at which runs of incurable batches with a finite loss begin. They look like overflows.
std::vector<int> disguised_runs(std::span<const Load> loads) {
  std::vector<int> starts;
  bool in_run = false;
  for (int step = 0; const Load& load : loads) {
    const bool disguised = is_incurable(load) && !load.nan_loss;
    if (disguised && !in_run) starts.push_back(step);
    in_run = disguised;
    ++step;
  }
  return starts;
}

// The share of the steps that it may take to tell them from overflows: the longest wait for 12.
double time_to_unmask(const std::vector<int>& starts, std::size_t steps) {
  int longest = 0;
  for (std::size_t i = 0; i < starts.size(); ++i) {
    const int end = i + 12 < starts.size() ? starts[i + 12] : static_cast<int>(steps);
    longest = std::max(longest, end - starts[i]);
  }
  return longest / static_cast<double>(steps);
}

// Whether the gradients that are not zero all lie within 4 octaves, with the same unseen range.
bool is_steady(std::vector<Load> loads) {
  std::erase_if(loads, [](const Load& load) { return load.largest == 0; });
  if (loads.empty()) return true;
  const auto [low, high] = std::ranges::minmax(loads, {}, &Load::largest);
  return high.largest <= 16 * low.largest && std::ranges::all_of(loads, [&](const Load& load) {
           return load.unseen == loads.front().unseen && load.fp32_only == 0;
         });
}

}  // namespace

Evidence evidence_of(const Load& load, double scale) {
  const double held = load.largest * scale;
  if (!(held * load.unseen < 65520))
    return Evidence::of(load.nan_loss ? NAN : 2, {.nan = 1, .first = {}});
  const double in_fp16 = held > 0x1p-25 ? std::max(held, 0x1p-24) : 0;
  const double in_fp32 = load.fp32_only * scale;
  // The 255 smaller values add 18% to the square of the largest.
  return Evidence::of(2, {.sum_squares = (1.18 * in_fp16 * in_fp16) + (in_fp32 * in_fp32),
                          .max_abs = static_cast<float>(std::max(in_fp16, in_fp32)),
                          .first = {}});
}

// The values lie 4 + 2.5 |N(0, 1)| octaves below the largest, and round to zero from 2^-25 down.
double flushed_share(const Load& load, double scale) {
  if (load.largest * scale > 0x1p-8) return 0;
  const double room = std::log2(load.largest * scale) + 25 - 4;
  return std::erfc(std::max(room, 0.0) / 2.5 / std::numbers::sqrt2);
}

std::string regret_of(const Outcome& ours, std::span<const Load> loads) {
  if (ours.failed) return "false failure: every burst was shorter than the patience";
  std::vector<Load> curable(loads.begin(), loads.end());
  const bool some_incurable = std::erase_if(curable, is_incurable) > 0;
  const Outcome theirs = run(loads, PyTorchRule());
  // Incurable batches sink PyTorch's scale until it trains on zeros, and so loses nothing.
  const Outcome undisturbed = some_incurable ? run(curable, PyTorchRule()) : theirs;
  const std::vector<int> disguised = disguised_runs(loads);
  const bool distinguishable = disguised.empty() || is_steady(curable);

  const std::int64_t their_lost = std::max(theirs.lost, undisturbed.lost);
  if (distinguishable && ours.lost > (2 * their_lost) + 10)
    return fmt::format("lost: {} batches, against PyTorch's {}", ours.lost, their_lost);
  if (std::ranges::count_if(curable, [](const Load& load) { return load.largest > 0; }) < 500)
    return "";
  if (ours.flushed > theirs.flushed + 0.02 && ours.flushed > flushed_with_late_growth(loads) + 0.02)
    return fmt::format("flushed: {:.3f}, against PyTorch's {:.3f}", ours.flushed, theirs.flushed);
  if (some_incurable && distinguishable &&
      ours.flushed >
          flushed_with_late_growth(curable) + 0.05 + time_to_unmask(disguised, loads.size()))
    return fmt::format("range: incurable batches left {:.3f} flushed", ours.flushed);
  return "";
}

std::string regret_of(const Workload& workload) {
  const std::vector<Load> loads = loads_of(workload);
  return regret_of(run(loads, Scaler({.on_failure = OnFailure::return_decision}, nullptr)), loads);
}

}  // namespace scalekeeper::properties
