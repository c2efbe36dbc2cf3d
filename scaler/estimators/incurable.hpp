// Tells batches that are NaN at any scale from real overflows, when the loss does not.
//
// The two look alike, except that only the first kind persists at the lowest scale. So when
// overflows keep coming while gradients flush, a test waits far down for the next one.
#pragma once

#include <cstdint>

#include "scaler/estimators/baseline.hpp"
#include "scaler/estimators/headroom.hpp"

namespace scalekeeper::estimators {

struct Incurable {
  static constexpr std::int32_t suspicious_runs = 8;
  static constexpr std::int32_t max_runs = 1 << 20;
  static constexpr std::int32_t excused_per_run = 4;
  static constexpr std::int32_t test_drop = 24;  // Still shows the batch of a real overflow.
  static constexpr Level vanishing_level = -17 * octave;

  // Since the last long calm:
  std::int32_t runs = 0;                       // Of overflows in a row.
  std::int32_t highest_served = -no_exponent;  // The exponent of a finite step that was not zero.

  std::int32_t excused = 0;  // Further runs that are taken to be incurable, and teach nothing.
  bool flushed = false;      // Gradients may have, since the last suspicion.
  bool testing = false;

  SCALEKEEPER_HD void observe(const Observation& seen) {
    if (seen.all_zero()) return;
    highest_served = greater(highest_served, seen.exponent);
    flushed = flushed || seen.may_flush();
  }

  SCALEKEEPER_HD void begin_run() {
    runs = lesser(runs + 1, +max_runs);
    excused = greater(excused - 1, 0);
  }

  // A test flushes everything for about `gap` steps, so it must be affordable. It costs nothing
  // where everything vanishes anyway.
  SCALEKEEPER_HD void suspect(Baseline& baseline, const Headroom& headroom, std::int32_t exponent,
                              std::int32_t gap) {
    const bool vanishing = headroom.known() && headroom.envelope_at(exponent) < vanishing_level;
    const bool suspicious = runs >= suspicious_runs && (flushed || vanishing);
    flushed = false;
    if (!suspicious) return;
    if (vanishing) baseline.allow_flushing_all_for(2 * (gap + 1));
    if (baseline.affords_flushing_all_for(gap)) testing = true;
  }

  // What was allowed for a test is not left over for anything else.
  SCALEKEEPER_HD void end_test(Baseline& baseline) {
    if (testing) baseline.allowance = 0;
    testing = false;
  }

  // The trust is limited, since real overflows may come to hide among these. It grows with the
  // evidence, so tests become ever rarer.
  SCALEKEEPER_HD void prove(Baseline& baseline) {
    excused = excused_per_run * runs;
    end_test(baseline);
  }

  bool operator==(const Incurable&) const = default;
};

}  // namespace scalekeeper::estimators
