// Tells a run that diverges from one whose loss or gradient norm rises for a healthy reason.
#pragma once

#include <cstdint>
#include <optional>

#include "scalekeeper/report.hpp"

namespace scalekeeper {

// How much of a series it takes to learn its level, and to believe a rise.
struct Pace {
  std::int32_t learn = 32;
  std::int32_t sustain = 16;
  std::int32_t judge_from = learn;  // A rise among earlier samples is learned as usual.
  bool contested = false;  // Several optimizers may be playing against each other, as in a GAN.
};

// Detects a series that goes far above its usual level and stays there.
struct Trend {
  std::int32_t samples = 0;  // Up to `Pace::learn`.
  double level = 0;          // A moving mean of the values that were not far above.
  double usual = 0;          // Follows `level` down at once, and up slowly.
  double highest = 0;        // Of `level`.
  double last = 0;
  double spread = 0;       // The mean change from one of those to the next: noise, not trend.
  double now = 0;          // A moving mean of the values that were far above.
  std::int32_t score = 0;  // Up one for each of those, and down one for any other.
  std::uint64_t since_step = 0;
  bool alarmed = false;  // From a score of `Pace::sustain` until it is 0 again.

  // A value is far above when it exceeds `usual` by `allowance`, and stands out from the noise.
  void observe(std::uint64_t step, double value, double allowance, const Pace& pace);

  bool operator==(const Trend&) const = default;
};

// What the loss's level has done so far, which decides what a rise means.
struct LossHistory {
  double lowest = 0;
  double crest = 0;      // The highest since it was lowest.
  double earlier = 0;    // A slower mean.
  bool wanders = false;  // It has risen a good way and come down again by itself.

  void observe(const Trend& loss, const Pace& pace);

  bool operator==(const LossHistory&) const = default;
};

struct DivergenceDetector {
  Trend loss;
  Trend log_norm;
  LossHistory history;
  bool began_at_zero = false;  // As GRPO's loss does, which then takes either sign.

  // Values that are zero or not finite are ignored. A `step` of 0 is unknown.
  void observe_loss(std::uint64_t step, double value, const Pace& pace = {});
  void observe_norm(std::uint64_t step, double value, const Pace& pace = {});

  [[nodiscard]] std::optional<Divergence> divergence() const;

  bool operator==(const DivergenceDetector&) const = default;

 private:
  [[nodiscard]] double loss_allowance(std::uint64_t step, const Pace& pace) const;
};

}  // namespace scalekeeper
