// The default estimator. It keeps the scale below two limits, and docs/policy.md gives the reasons.
//
// - What it can see: an envelope of the largest gradient stays a margin below the edge, the level
//   at which overflow is expected. Values that it cannot see show up as a lower edge.
// - What it has been told: an overflow sets a ceiling below that scale, which is lifted again after
//   a wait. With only an overflow flag, this is all there is.
#pragma once

#include <cstdint>
#include <cstring>

#include "scaler/estimators/observation.hpp"

namespace scalekeeper::estimators {

inline constexpr Level no_level = -1024 * octave;

// A float's bits are a piecewise linear logarithm of it, never more than 0.09 octaves too low.
SCALEKEEPER_HD inline Level level_of(float magnitude) {
  std::int32_t bits = 0;
  ::memcpy(&bits, &magnitude, sizeof bits);
  return (bits >> 11) - (127 * octave);
}

// Rounds down.
SCALEKEEPER_HD constexpr std::int32_t octaves_in(Level level) { return level >> 12; }

struct Measured {
  static constexpr Level fp16_edge = 16 * octave;
  static constexpr Level slack = octave / 4;     // Spare room that a raise needs, against jitter.
  static constexpr Level creep = octave / 4096;  // Of a lowered edge, each step.
  static constexpr std::int32_t max_drop = 12;   // Five of these span the default range.
  static constexpr std::int32_t min_wait = 32;   // Long enough for a search to settle.
  static constexpr std::int32_t max_wait = 4096;
  static constexpr std::int32_t wait_growth = 8;
  // Steps past fp16's range after which the largest gradient is ignored, and the most that count.
  static constexpr std::int32_t blind_from = 8;
  static constexpr std::int32_t max_excess = blind_from + max_drop;
  static constexpr std::int32_t no_floor = -exponent_limit - 1;

  Level envelope = no_level;  // Of the largest unscaled gradient.
  Level proven = no_level;    // The highest scaled level that came through without an overflow.
  Level edge = fp16_edge;
  std::int32_t ceiling = exponent_limit;
  std::int32_t wait = min_wait;  // Applied steps between lifts of the ceiling.
  std::int32_t waited = 0;
  std::int32_t doubt = 0;           // Steps for which the visible maximum may not lower the scale.
  std::int32_t excess = 0;          // Up one for each step past fp16's range, else down one.
  std::int32_t guarded = no_floor;  // The starting exponent, until a step has really overflowed.
  std::int32_t last_applied = exponent_limit;  // The exponent of the last applied step.
  std::int32_t overflows = 0;                  // Since that step, up to `max_drop`.
  std::int32_t too_low = no_floor;  // The exponent at which gradients vanished since then.
  bool surprised = false;           // The one overflow since then was at a scale that had worked.

  SCALEKEEPER_HD static Measured starting_at(std::int32_t exponent) {
    return {.guarded = exponent};
  }

  SCALEKEEPER_HD std::int32_t propose(const Policy& policy, const Observation& seen) {
    if (seen.outcome == machine::Outcome::applied) return after_applied(policy.tuning, seen);
    if (seen.outcome == machine::Outcome::overflowed) return after_overflow(seen);
    if (seen.outcome == machine::Outcome::vanished) {
      // Bad batches are likelier than so much unseen range, so try where the descent began.
      too_low = seen.exponent;
      return ceiling;
    }
    return seen.exponent;
  }

  SCALEKEEPER_HD std::int32_t after_overflow(const Observation& seen) {
    const bool first = overflows == 0;
    const bool probe_failed = first && seen.exponent > last_applied;
    const std::int32_t drop = seen.warmup     ? max_drop
                              : seen.measured ? lesser(1 << overflows, +max_drop)
                                              : 1;
    surprised = first && !probe_failed && !seen.warmup;
    overflows = lesser(overflows + 1, +max_drop);
    guarded = no_floor;
    waited = 0;
    // The drop may hide this evidence, so it is worth a climb all the way back.
    if (level_of(seen.peak) >= fp16_edge) excess = max_excess;
    // The rest of a burst teaches nothing: its batches may be NaN at any scale.
    if (first) ceiling = seen.exponent - 1;
    if (first && !seen.warmup) wait = lesser(wait * wait_growth, +max_wait);
    if (probe_failed) return last_applied;
    // No further than halfway to where the gradients vanished.
    return greater(seen.exponent - drop, (seen.exponent + too_low + 1) >> 1);
  }

  SCALEKEEPER_HD std::int32_t after_applied(const Tuning& tuning, const Observation& seen) {
    const bool after_burst = overflows > 1 && !seen.warmup;
    if (surprised && proven != no_level) edge = lesser(edge, proven);
    surprised = false;
    overflows = 0;
    too_low = no_floor;
    last_applied = seen.exponent;
    if (seen.measured && seen.peak == 0) return seen.exponent;  // It says nothing about range.

    const Level level = seen.measured ? level_of(seen.peak) : no_level;
    const bool blind = !seen.measured || excess >= blind_from;
    if (seen.measured) follow(tuning, level, seen.exponent);
    lift_ceiling(seen);
    // Up one octave at a time, so that a failure shows where the limit is. After a burst, straight
    // back to where it began.
    const std::int32_t reach =
        greater(seen.exponent, after_burst ? ceiling : lesser(ceiling, seen.exponent + 1));
    if (blind) return reach;

    const Level room = edge - tuning.margin - envelope - (seen.exponent * octave);
    if (room < 0 && doubt == 0) {
      return greater(seen.exponent + octaves_in(room), lesser(seen.exponent, guarded));
    }
    const Level spare = lesser(room, edge - tuning.margin - level) - slack;
    return clamped(seen.exponent + octaves_in(spare), seen.exponent, reach);
  }

  SCALEKEEPER_HD void follow(const Tuning& tuning, Level level, std::int32_t exponent) {
    const Level unscaled = level - (exponent * octave);
    envelope = envelope == no_level
                   ? unscaled
                   : clamped(unscaled, envelope - tuning.decay, envelope + tuning.rise);
    // A value past fp16's range that did not overflow was never held in fp16.
    doubt = level >= fp16_edge ? max_wait : greater(doubt - 1, 0);
    excess = clamped(excess + (level >= fp16_edge ? 1 : -1), 0, +max_excess);
    proven = lesser(greater(proven, level), +fp16_edge);
    edge = clamped(edge + creep, proven, +fp16_edge);
  }

  // A ceiling that leaves the largest gradient below 1 wastes half of fp16's range, and more likely
  // comes from bad batches than from unseen values. It is lifted soon, and all the way.
  SCALEKEEPER_HD void lift_ceiling(const Observation& seen) {
    const std::int32_t fed = seen.measured ? -octaves_in(envelope) : no_floor;
    if (++waited < (ceiling < fed ? min_wait : wait)) return;
    ceiling = lesser(greater(ceiling + 1, fed), +exponent_limit);
    wait = greater(wait / 2, +min_wait);
    waited = 0;
  }

  bool operator==(const Measured&) const = default;
};

}  // namespace scalekeeper::estimators
