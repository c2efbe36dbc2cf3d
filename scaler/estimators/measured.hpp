// The default estimator. docs/policy.md gives the reasons.
//
// - What it sees only ever raises the scale, up to a margin below the expected overflow.
// - An overflow lowers the scale, further each time that it recurs.
// - PyTorch's rule runs alongside as a baseline, and the cost of straying from it is bounded.
// - Overflows that persist at the lowest scale are incurable, and the scale goes back.
#pragma once

#include <cstdint>

#include "scaler/estimators/baseline.hpp"
#include "scaler/estimators/clipping.hpp"
#include "scaler/estimators/headroom.hpp"
#include "scaler/estimators/incurable.hpp"
#include "scaler/estimators/observation.hpp"

namespace scalekeeper::estimators {

struct Measured {
  static constexpr std::int32_t max_drop = 12;     // Four of these span the default range.
  static constexpr std::int32_t overshoot = 4;     // Octaves below the baseline.
  static constexpr std::int32_t probe_after = 32;  // Steps. Long enough for a search to settle.
  static constexpr std::int32_t calm_steps = Baseline::growth_interval;
  static constexpr std::int32_t max_steps_counted = 1 << 16;
  static constexpr Level leap_level = 9 * octave;  // Leaves room for the usual unseen range.

  Headroom headroom{};
  Baseline baseline{};
  Incurable incurable{};
  ClippingDetector clipping{};
  std::int32_t overflows_in_a_row = 0;  // Up to `max_drop`.
  std::int32_t steps_since_overflow = calm_steps;
  std::int32_t flushing_steps = 0;             // In a row, counted up to the next probe.
  std::int32_t blamed_exponent = no_exponent;  // For the current run of overflows.
  std::int32_t last_finite_exponent = no_exponent;
  bool descend_slowly = false;  // A fast descent went too far, with no calm since.
  // The last overflow came with a finite value past fp16's range, such as a sum in fp32.
  bool peak_misleads = false;

  SCALEKEEPER_HD static Measured starting_at(std::int32_t exponent) {
    return {.baseline = {.exponent = exponent, .earned_exponent = exponent}};
  }

  // Whether gradients that vanish at this scale would be the fault of a fast descent.
  [[nodiscard]] SCALEKEEPER_HD bool overshot(std::int32_t exponent) const {
    const bool on_purpose = incurable.testing && overflows_in_a_row == 1;
    return exponent + overshoot <= baseline.exponent && !descend_slowly && !on_purpose;
  }

  SCALEKEEPER_HD std::int32_t propose(const Policy& policy, const Observation& seen) {
    if (seen.outcome == machine::Outcome::not_the_scale) return seen.exponent;
    const std::int32_t wish = seen.outcome == machine::Outcome::overflowed
                                  ? after_overflow(policy, seen)
                                  : after_finite(policy, seen);
    return lesser(wish, baseline.highest_exponent());
  }

  bool operator==(const Measured&) const = default;

 private:
  SCALEKEEPER_HD std::int32_t after_overflow(const Policy& policy, const Observation& seen) {
    const std::int32_t exponent = seen.exponent;
    // The forward pass is the likelier cause, so this teaches nothing.
    if (seen.warmup && seen.bad_loss) return exponent - max_drop;

    const bool first = overflows_in_a_row == 0;
    const std::int32_t gap = steps_since_overflow;
    overflows_in_a_row = lesser(overflows_in_a_row + 1, +max_drop);
    steps_since_overflow = 0;
    if (first) incurable.begin_run();
    const bool at_floor = exponent == policy.min_exponent;
    if (incurable.excused > 0 && (at_floor || headroom.has_served(exponent))) return exponent - 1;
    if (at_floor) return after_incurable(policy);

    if (exponent <= baseline.exponent) incurable.suspect(baseline, headroom, exponent, gap);
    baseline.overflow_at(policy, exponent);
    if (first) blamed_exponent = exponent;
    const bool raise_failed = first && exponent > last_finite_exponent;
    peak_misleads = !raise_failed && seen.peak_level() >= fp16_limit;
    if (raise_failed) return last_finite_exponent;
    if (incurable.testing) return exponent - Incurable::test_drop;
    if (seen.warmup) return exponent - max_drop;
    if (first && gap < policy.tuning.recurrence) {
      blamed_exponent = exponent - 1;
      return exponent - 2;
    }
    if (!seen.measured || descend_slowly) return exponent - 1;
    return exponent - lesser(1 << (overflows_in_a_row - 1), +max_drop);
  }

  // Takes back what the overflows have taught. The next finite check then raises the scale.
  SCALEKEEPER_HD std::int32_t after_incurable(const Policy& policy) {
    incurable.prove(baseline);
    blamed_exponent = no_exponent;
    headroom.limit = fp16_limit;
    baseline.exponent = greater(baseline.exponent, incurable.highest_served - 2);
    return policy.min_exponent;
  }

  SCALEKEEPER_HD std::int32_t after_finite(const Policy& policy, const Observation& seen) {
    const std::int32_t exponent = seen.exponent;
    // The batch that a test waits for has come, and was a real overflow.
    if (seen.peak_level() > headroom.envelope_at(exponent) + octave) incurable.end_test(baseline);
    learn(policy, seen);
    if (incurable.testing && baseline.pay_for_flushing_at(exponent)) return exponent;
    incurable.end_test(baseline);
    // After a first run of overflows, the scale may climb back to just below where it began.
    const bool climbing_back = incurable.runs == 1 && exponent + 1 < blamed_exponent;
    if (blamed_exponent != no_exponent && !climbing_back) {
      headroom.blame(blamed_exponent);
      blamed_exponent = no_exponent;
    }

    const std::int32_t next = seen.may_flush() ? after_flushing(seen) : exponent;
    if (clipping.detected()) return clamped(baseline.exponent, exponent, next);
    peak_misleads = peak_misleads && exponent < baseline.exponent;
    if (peak_misleads) return greater(next, exponent + 1);
    if (!seen.shows_range()) return next;
    // One octave at a time, so that an overflow shows where the limit is. Only the way back from a
    // drop is taken in a leap.
    // A leap would shrink clipped gradients a thousandfold, so a small raise first rules that out.
    const bool may_be_clipped = (seen.warmup && incurable.runs > 0) || clipping.matches > 0;
    const std::int32_t leap =
        may_be_clipped ? exponent : lesser(baseline.exponent, headroom.exponent_for(leap_level));
    const std::int32_t highest =
        headroom.highest_exponent(policy.tuning, baseline.exponent, incurable.excused > 0);
    return greater(next, lesser(greater(leap, exponent + 1), lesser(highest, blamed_exponent - 1)));
  }

  SCALEKEEPER_HD void learn(const Policy& policy, const Observation& seen) {
    // Half of a test's steps count, so one that ends too soon is followed by a somewhat longer one.
    // A test is no calm.
    if (!incurable.testing ||
        (baseline.clean_steps % 2 == 0 && steps_since_overflow + 1 != calm_steps))
      steps_since_overflow = lesser(steps_since_overflow + 1, +max_steps_counted);
    if (steps_since_overflow == calm_steps) {
      incurable = {};
      descend_slowly = false;
      baseline.spare_skips = greater(baseline.spare_skips, 1);
    }
    if (overflows_in_a_row > 1 && seen.may_flush() && overshot(seen.exponent))
      descend_slowly = true;
    overflows_in_a_row = 0;
    last_finite_exponent = seen.exponent;
    flushing_steps = seen.may_flush() ? (flushing_steps % probe_after) + 1 : 0;
    headroom.observe(policy.tuning, seen, steps_since_overflow);
    baseline.observe(policy, seen);
    incurable.observe(seen);
    clipping.observe(seen, seen.exponent);
  }

  // Goes back up to the baseline when staying below it costs too much, and probes higher when
  // gradients have flushed for long.
  SCALEKEEPER_HD std::int32_t after_flushing(const Observation& seen) {
    const bool stays =
        baseline.pay_for_flushing_at(seen.exponent) && seen.outcome != machine::Outcome::vanished;
    const std::int32_t next = stays ? seen.exponent : greater(seen.exponent, baseline.exponent);
    const bool vanishing = seen.shows_range() && seen.peak_level() < flushing_level;
    // Incurable batches have used up the lead, though they were not lost.
    const bool vanished = seen.all_zero() && flushing_steps == probe_after &&
                          headroom.envelope_at(seen.exponent) < Incurable::vanishing_level;
    if ((vanishing || vanished) && incurable.excused > 0)
      baseline.exponent = greater(baseline.exponent, lesser(seen.exponent + 1, +exponent_limit));
    if (flushing_steps < probe_after) return next;
    if (seen.all_zero()) return greater(next + 2, baseline.exponent);
    if (!seen.shows_range()) return steps_since_overflow >= calm_steps ? next + 1 : next;
    if (vanishing) headroom.restart_from(seen);
    return next;
  }
};

}  // namespace scalekeeper::estimators
