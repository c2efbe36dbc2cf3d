#include "scaler/reports/trend.hpp"

#include <algorithm>
#include <cmath>

namespace scalekeeper {
namespace {

// A loss near zero has spikes of many times its level in healthy runs, so a rise must also undo a
// good part of the progress made.
constexpr Trend::Rule loss_rule{.share_of_level = 0.5, .share_of_progress = 0.25, .fixed = 0};
// In octaves: eight times the usual norm, and more than it was at its highest.
constexpr Trend::Rule log_norm_rule{.share_of_level = 0, .share_of_progress = 1.25, .fixed = 3};

constexpr double noise_multiple = 3;
constexpr double slow_rise = 32;  // How much slower than `level` the usual level rises.

}  // namespace

void Trend::observe(std::uint64_t step, double value, const Rule& rule, const Pace& pace) {
  const bool learning = samples < pace.learn;
  const double allowance =
      std::max({rule.share_of_level * std::abs(usual), rule.share_of_progress * (highest - usual),
                rule.fixed, noise_multiple * spread});
  if (samples >= pace.judge_from && value - usual > allowance) {
    if (score == 0) since_step = step;
    now = score == 0 ? value : now + ((value - now) / 4);
    score = std::min(score + 1, pace.sustain);
    alarmed = alarmed || score == pace.sustain;
    return;
  }
  score = std::max(score - 1, 0);
  alarmed = alarmed && score > 0;
  if (learning) ++samples;
  if (samples > 1) spread += (std::abs(value - last) - spread) / samples;
  last = value;
  level += (value - level) / samples;
  usual = learning ? level : std::min(level, usual + ((level - usual) / (slow_rise * samples)));
  highest = learning ? level : std::max(highest, usual);
}

void DivergenceDetector::observe_loss(std::uint64_t step, double value, const Pace& pace) {
  if (std::isfinite(value)) loss.observe(step, value, loss_rule, pace);
}

void DivergenceDetector::observe_norm(std::uint64_t step, double value, const Pace& pace) {
  if (std::isfinite(value) && value > 0)
    log_norm.observe(step, std::log2(value), log_norm_rule, pace);
}

std::optional<Divergence> DivergenceDetector::divergence() const {
  if (loss.alarmed) return Divergence{true, loss.since_step, loss.usual, loss.now};
  if (!log_norm.alarmed) return std::nullopt;
  return Divergence{false, log_norm.since_step, std::exp2(log_norm.usual), std::exp2(log_norm.now)};
}

}  // namespace scalekeeper
