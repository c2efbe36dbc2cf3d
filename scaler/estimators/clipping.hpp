// Detects gradients that were clipped while scaled: their size stays put when the scale moves.
#pragma once

#include <cstdint>
#include <cstdlib>

#include "scaler/estimators/observation.hpp"

namespace scalekeeper::estimators {

struct ClippingDetector {
  static constexpr Level tolerance = octave / 512;   // Covers fp16's rounding.
  static constexpr std::int32_t matches_needed = 2;  // One could be chance.

  // Of the latest step, or of the one that settled it. Clipping by value fixes the peak.
  Level norm = no_level;
  Level peak = no_level;
  std::int32_t exponent = 0;
  std::int32_t matches = 0;  // Steps in a row that left the size as it was, from a raise on.

  [[nodiscard]] SCALEKEEPER_HD bool detected() const { return matches == matches_needed; }

  // Takes a step with finite gradients.
  SCALEKEEPER_HD void observe(const Summary& step, std::int32_t used) {
    if (!step.measured || step.peak == 0) return;
    const Level norm_rise = level_of(step.norm) - norm;
    const Level peak_rise = level_of(step.peak) - peak;
    // Somewhat smaller gradients pass under a clip, and do not show that it is gone.
    const Level rise = lesser(norm_rise, peak_rise);
    if (detected() && rise <= tolerance && rise > -8 * octave) return;
    const bool same = (step.norm > 0 && ::abs(norm_rise) <= tolerance) || peak_rise == 0;
    // A lower scale proves nothing: it may be the answer to gradients that grew as much.
    matches = same && (matches > 0 || used > exponent) ? lesser(matches + 1, +matches_needed) : 0;
    norm += norm_rise;
    peak += peak_rise;
    exponent = used;
  }

  bool operator==(const ClippingDetector&) const = default;
};

}  // namespace scalekeeper::estimators
