// Detects a series that goes far above its recent level and stays there.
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
};

struct Trend {
  // A value is far above the usual level when it exceeds it by each of these.
  struct Rule {
    double share_of_level;
    double share_of_progress;  // Of the fall from the highest level so far.
    double fixed;
  };

  std::int32_t samples = 0;  // Up to `Pace::learn`.
  double level = 0;          // A moving mean of the values that were not far above.
  double usual = 0;          // Follows `level` down at once, and up slowly.
  double highest = 0;
  double last = 0;
  double spread = 0;       // The mean change from one of those to the next: noise, not trend.
  double now = 0;          // A moving mean of the values that were far above.
  std::int32_t score = 0;  // Up one for each of those, and down one for any other.
  std::uint64_t since_step = 0;
  bool alarmed = false;  // From a score of `Pace::sustain` until it is 0 again.

  void observe(std::uint64_t step, double value, const Rule& rule, const Pace& pace);

  bool operator==(const Trend&) const = default;
};

struct DivergenceDetector {
  Trend loss;
  Trend log_norm;

  // Values that are not finite are ignored.
  void observe_loss(std::uint64_t step, double value, const Pace& pace = {});
  void observe_norm(std::uint64_t step, double value, const Pace& pace = {});

  [[nodiscard]] std::optional<Divergence> divergence() const;

  bool operator==(const DivergenceDetector&) const = default;
};

}  // namespace scalekeeper
