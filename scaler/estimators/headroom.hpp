// How high the scale can go, judged by the largest gradient.
#pragma once

#include <cstdint>

#include "scaler/estimators/observation.hpp"

namespace scalekeeper::estimators {

struct Headroom {
  // So few steps say little of the tail, and get this much more margin.
  static constexpr std::int32_t first_samples = 32;
  static constexpr Level first_margin = 2 * octave;
  // How far below `proven` overflows can wear the scale down while the baseline stays up.
  static constexpr Level max_wear = 3 * octave;

  // The largest unscaled gradient of late. It forgets slowly.
  Level envelope = no_level;
  // The scaled level at which the envelope is expected to overflow. It is below fp16's limit when
  // something unseen, such as an activation's gradient, overflows first.
  Level limit = fp16_limit;
  // The highest scaled level that has ever come through.
  Level proven = no_level;
  std::int32_t samples = 0;  // Up to `first_samples`.

  [[nodiscard]] SCALEKEEPER_HD bool known() const { return samples > 0; }

  [[nodiscard]] SCALEKEEPER_HD Level envelope_at(std::int32_t exponent) const {
    return envelope + (exponent * octave);
  }

  // The highest exponent that keeps the envelope at or below a scaled level.
  [[nodiscard]] SCALEKEEPER_HD std::int32_t exponent_for(Level level) const {
    return octaves_in(level - envelope);
  }

  // Whether gradients as large as this scale makes them have come through, for all we know, or are
  // too small to overflow.
  [[nodiscard]] SCALEKEEPER_HD bool has_served(std::int32_t exponent) const {
    return !known() ||
           lesser(envelope_at(exponent), +fp16_limit) <= greater(proven, +flushing_level);
  }

  // While overflows teach nothing, the scale keeps to what has served, unless that would flush.
  [[nodiscard]] SCALEKEEPER_HD std::int32_t highest_exponent(const Tuning& tuning,
                                                             std::int32_t baseline,
                                                             bool overflows_excused) const {
    const Level caution = samples < first_samples ? first_margin : 0;
    const std::int32_t highest =
        greater(exponent_for(lesser(limit, fp16_limit - caution) - tuning.margin),
                lesser(baseline, exponent_for(proven - max_wear)));
    const Level safe = greater(proven - tuning.margin, flushing_level + (4 * octave));
    return overflows_excused ? lesser(highest, exponent_for(safe)) : highest;
  }

  // Takes a step with finite gradients. A lowered limit creeps back up to be tested again: an
  // octave in the first 4,096 steps without an overflow, two in the next, and so on.
  SCALEKEEPER_HD void observe(const Tuning& tuning, const Observation& seen,
                              std::int32_t steps_since_overflow) {
    const Level peak = seen.peak_level();
    if (peak == no_level) return;
    envelope = greater(peak - (seen.exponent * octave), envelope - tuning.decay);
    limit = lesser(greater(limit + 1 + (steps_since_overflow / 4096), peak), +fp16_limit);
    proven = clamped(peak, proven, +fp16_limit);
    samples = lesser(samples + 1, +first_samples);
  }

  SCALEKEEPER_HD void restart_from(const Observation& seen) {
    envelope = seen.peak_level() - (seen.exponent * octave);
  }

  SCALEKEEPER_HD void blame(std::int32_t exponent) {
    if (known()) limit = lesser(limit, envelope_at(exponent));
  }

  bool operator==(const Headroom&) const = default;
};

}  // namespace scalekeeper::estimators
