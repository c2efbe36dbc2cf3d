// Each rule of the default estimator, from the state in which it applies. Whole runs reach some of
// these states only after thousands of steps.
#include <gtest/gtest.h>

#include <cmath>

#include "scaler/estimators/measured.hpp"

namespace scalekeeper::estimators {
namespace {

using machine::Outcome;

const Policy policy;

// A step at the scale 2^exponent, whose largest scaled gradient is 2^level.
Observation finite(int exponent, double level) {
  const auto peak = static_cast<float>(std::exp2(level));
  return {{.peak = peak, .norm = 8 * peak}, Outcome::applied, exponent, false};
}

Observation zeros(int exponent) { return finite(exponent, -INFINITY); }
Observation overflow(int exponent) { return {{}, Outcome::overflowed, exponent, false}; }

// It has trained at 2^16, with gradients that reach 2^14 there.
Measured settled() {
  Measured measured = Measured::starting_at(16);
  for (int step = 0; step < 40; ++step) measured.propose(policy, finite(16, 14));
  return measured;
}

// Overflows keep coming, 200 steps apart, and gradients have flushed.
Measured suspicious() {
  Measured measured = settled();
  measured.incurable.runs = Incurable::suspicious_runs;
  measured.steps_since_overflow = 200;
  measured.incurable.observe(finite(16, -13));
  measured.baseline.allowance = Baseline::max_allowance;
  return measured;
}

Measured in_a_test() {
  Measured measured = suspicious();
  measured.propose(policy, overflow(16));
  return measured;
}

TEST(MeasuredParts, ASkipThatIsNotTheScalesFaultTeachesNothing) {
  Measured measured = settled();
  EXPECT_EQ(measured.propose(policy, {{.peak = 1, .norm = 8}, Outcome::not_the_scale, 16, false}),
            16);
  EXPECT_EQ(measured, settled());
}

TEST(MeasuredParts, ARecurringOverflowAlsoBlamesTheScaleBelow) {
  Measured measured = settled();
  measured.steps_since_overflow = 10;
  EXPECT_EQ(measured.propose(policy, overflow(16)), 14);
  measured.propose(policy, finite(14, 12));
  EXPECT_NEAR(measured.headroom.limit, 13 * octave, 8);
}

TEST(MeasuredParts, ATestBeginsOnlyIfGradientsFlushAndItCanBePaidFor) {
  EXPECT_EQ(suspicious().propose(policy, overflow(16)), 16 - Incurable::test_drop);

  Measured poor = suspicious();
  poor.baseline.allowance = 0;
  EXPECT_EQ(poor.propose(policy, overflow(16)), 15);
  // That suspicion is used up, so the next one needs new flushing.
  poor.baseline.allowance = Baseline::max_allowance;
  poor.propose(policy, overflow(15));
  EXPECT_FALSE(poor.incurable.testing);
}

TEST(MeasuredParts, ATestIsFreeWhereEverythingVanishesAnyway) {
  Measured measured = suspicious();
  measured.baseline.allowance = 0;
  measured.headroom.envelope = -40 * octave;
  EXPECT_EQ(measured.propose(policy, overflow(16)), 16 - Incurable::test_drop);
}

TEST(MeasuredParts, ATestWaitsUntilALargeBatchComesOrItsAllowanceIsSpent) {
  Measured waiting = in_a_test();
  EXPECT_EQ(waiting.propose(policy, finite(-8, -10)), -8);

  Measured answered = waiting;
  EXPECT_GT(answered.propose(policy, finite(-8, -4)), -8);
  EXPECT_FALSE(answered.incurable.testing);
  EXPECT_LE(answered.baseline.allowance, 1);

  waiting.baseline.allowance = 0;
  EXPECT_GT(waiting.propose(policy, finite(-8, -10)), -8);
  EXPECT_FALSE(waiting.incurable.testing);
}

TEST(MeasuredParts, AnOverflowAtTheFloorTakesBackWhatOverflowsHaveTaught) {
  Measured measured = in_a_test();
  measured.headroom.limit = 5 * octave;
  measured.propose(policy, overflow(policy.min_exponent));
  EXPECT_FALSE(measured.incurable.testing);
  measured.propose(policy, finite(0, -2));
  EXPECT_EQ(measured.headroom.limit, fp16_limit);
}

TEST(MeasuredParts, TheTrustInIncurableBatchesRunsOut) {
  Measured measured = settled();
  measured.incurable.excused = 2;
  for (const int baseline : {16, 15}) {
    measured.propose(policy, overflow(16));
    EXPECT_EQ(measured.baseline.exponent, baseline);
    measured.propose(policy, finite(16, 14));
  }
}

TEST(MeasuredParts, VanishingGradientsLiftTheBaselineOnlyAmidIncurableBatches) {
  for (const int excused : {0, 5}) {
    Measured measured = settled();
    measured.incurable.excused = excused;
    measured.propose(policy, finite(16, -14));
    EXPECT_EQ(measured.baseline.exponent, excused > 0 ? 17 : 16);
  }
}

TEST(MeasuredParts, AMisleadingPeakIsIgnoredOnlyUpToTheBaseline) {
  Measured measured = settled();
  measured.peak_misleads = true;
  EXPECT_EQ(measured.propose(policy, finite(15, 15)), 16);
  EXPECT_EQ(measured.propose(policy, finite(16, 15)), 16);
}

TEST(MeasuredParts, ACalmRestoresFastDescentsAndASpareSkip) {
  Measured measured = settled();
  measured.descend_slowly = true;
  measured.baseline.spare_skips = 0;
  measured.steps_since_overflow = Measured::calm_steps - 1;
  EXPECT_EQ(measured.propose(policy, finite(16, 14)), 16);
  EXPECT_EQ(measured.baseline.highest_exponent(), 17);
  EXPECT_TRUE(measured.overshot(0));
}

TEST(MeasuredParts, ARunOfZerosRaisesTheScaleByTwoOctaves) {
  Measured measured = settled();
  for (int step = 1; step < Measured::probe_after; ++step) {
    EXPECT_EQ(measured.propose(policy, zeros(16)), 16);
  }
  EXPECT_EQ(measured.propose(policy, zeros(16)), 18);
}

TEST(MeasuredParts, ZerosSayNothingOfTheRangeOrOfWhichScalesServe) {
  Measured measured = settled();
  measured.propose(policy, zeros(20));
  EXPECT_EQ(measured.headroom, settled().headroom);
  EXPECT_EQ(measured.incurable, settled().incurable);
}

TEST(MeasuredParts, ARunOfTinyGradientsOutweighsTheLargeOnesBeforeIt) {
  Measured measured = settled();
  for (int step = 1; step < Measured::probe_after; ++step) {
    EXPECT_EQ(measured.propose(policy, finite(16, -13)), 16);
  }
  EXPECT_EQ(measured.propose(policy, finite(16, -13)), 17);
}

TEST(MeasuredParts, TheBaselineCountsItsGrowthFromItsLastOverflow) {
  Baseline baseline = settled().baseline;
  baseline.overflow_at(policy, 16);
  for (int step = 1; step < Baseline::growth_interval; ++step) {
    baseline.observe(policy, finite(15, 0));
  }
  EXPECT_EQ(baseline.exponent, 15);
  baseline.observe(policy, finite(15, 0));
  EXPECT_EQ(baseline.exponent, 16);
}

TEST(MeasuredParts, ClippingByNormAndByValueAreEachDetected) {
  for (const bool by_norm : {true, false}) {
    ClippingDetector detector;
    for (const int exponent : {1, 2, 3}) {
      const float moving = 0.1F * static_cast<float>(exponent);
      detector.observe({.peak = by_norm ? moving : 1, .norm = by_norm ? 1 : 1 + moving}, exponent);
    }
    EXPECT_TRUE(detector.detected()) << by_norm;
  }
}

}  // namespace
}  // namespace scalekeeper::estimators
