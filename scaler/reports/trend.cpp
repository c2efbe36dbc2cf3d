#include "scaler/reports/trend.hpp"

#include <algorithm>
#include <cmath>

namespace scalekeeper {
namespace {

constexpr double noise_multiple = 3;
constexpr double slow_rise = 32;  // How much slower than `level` the usual level rises.
constexpr double slow_mean = 8;   // The same for `earlier`.
constexpr std::uint64_t opening_steps = 300;
constexpr double notable = 0.2;  // A change of the loss, as a share of its level.

// In octaves of the gradient norm. Unfreezing layers raises it too, though seldom this far.
constexpr double norm_rise_with_a_worse_loss = 3;
constexpr double norm_rise_alone = 7.75;
constexpr double norm_rise_in_a_contest = 12;

bool is_opening(std::uint64_t step) { return step > 0 && step <= opening_steps; }

}  // namespace

void Trend::observe(std::uint64_t step, double value, double allowance, const Pace& pace) {
  const bool learning = samples < pace.learn;
  if (samples >= pace.judge_from && value - usual > std::max(allowance, noise_multiple * spread)) {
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
  highest = learning ? level : std::max(highest, level);
}

void LossHistory::observe(const Trend& loss, const Pace& pace) {
  const bool learning = loss.samples < pace.learn;
  earlier = learning ? loss.level : earlier + ((loss.level - earlier) / (slow_mean * pace.learn));
  if (learning || loss.level < lowest) lowest = crest = loss.level;
  crest = std::max(crest, loss.level);
  wanders = wanders || crest - loss.level > notable * std::abs(lowest);
}

double DivergenceDetector::loss_allowance(std::uint64_t step, const Pace& pace) const {
  const double size = std::abs(loss.usual);
  const double progress = loss.highest - loss.usual;
  // How far below zero a loss of either sign is known to go.
  const double depth = std::max(-history.lowest, began_at_zero ? 0.25 : 0);
  const double blow_up = progress + (3 * std::max(loss.highest, depth));
  // Such a loss may well rise as the model improves, and its size says nothing.
  if (loss.usual < 4 * depth) return blow_up;
  if (pace.contested) return std::min(blow_up, std::max(30 * size, 2 * progress));
  if (history.wanders) return std::min(blow_up, std::max(7 * size, progress / 2));
  if (is_opening(step)) return std::max(1.5 * size, progress / 2);
  // A small loss has spikes of many times its level, so a rise must also undo some progress.
  return std::max(progress > loss.highest / 2 ? size / 2 : size, progress / 4);
}

void DivergenceDetector::observe_loss(std::uint64_t step, double value, const Pace& pace) {
  if (loss.samples == 0 && std::abs(value) < 1e-6) began_at_zero = true;
  if (!std::isfinite(value) || value == 0) return;
  loss.observe(step, value, loss_allowance(step, pace), pace);
  history.observe(loss, pace);
  // A loss that rises from the start is still finding its level, as a generator's does.
  if (is_opening(step) && loss.level >= loss.highest) loss.usual = loss.level;
}

void DivergenceDetector::observe_norm(std::uint64_t step, double value, const Pace& pace) {
  if (!std::isfinite(value) || value <= 0) return;
  const bool loss_is_worse = loss.usual > 0 && !history.wanders && !is_opening(step) &&
                             (loss.score > 0 || loss.level > (1 + notable) * loss.usual);
  const bool loss_improves =
      loss.score == 0 && history.earlier - loss.level > 0.02 * std::abs(history.earlier);
  const double allowance = pace.contested  ? norm_rise_in_a_contest
                           : loss_is_worse ? norm_rise_with_a_worse_loss
                           : loss_improves ? INFINITY
                                           : norm_rise_alone;
  // It must also be higher than it has been.
  const double fall = log_norm.highest - log_norm.usual;
  log_norm.observe(step, std::log2(value), std::max(allowance, 1.25 * fall), pace);
  if (loss_improves && !loss_is_worse) log_norm.usual = log_norm.level;
}

std::optional<Divergence> DivergenceDetector::divergence() const {
  if (loss.alarmed) return Divergence{true, loss.since_step, loss.usual, loss.now};
  if (!log_norm.alarmed) return std::nullopt;
  return Divergence{false, log_norm.since_step, std::exp2(log_norm.usual), std::exp2(log_norm.now)};
}

}  // namespace scalekeeper
