// The default estimator in the cases that mislead one which steers by the largest gradient.
// A healthy batch has a gradient of 0.09, which overflows from a scale of 2^20.
#include "tests/scaler/trainer.hpp"

namespace scalekeeper {
namespace {

using properties::Route;

std::vector<int> exponents_after(Trainer& trainer, int steps, const Batch& batch = healthy) {
  std::vector<int> all;
  for (int step = 0; step < steps; ++step) {
    trainer.run(1, batch);
    all.push_back(trainer.exponent());
  }
  return all;
}

TEST(Measured, WarmupDropsFastAndThenClimbsToAMarginBelowTheLimit) {
  Trainer trainer({.init_scale = 0x1p32});
  EXPECT_THAT(exponents_after(trainer, 7), ElementsAre(20, 8, 9, 12, 13, 14, 15));
  EXPECT_EQ(trainer.run(60), 0);
  EXPECT_EQ(trainer.exponent(), 17);
  EXPECT_EQ(trainer.scaler.state(), State::stable);
}

TEST(Measured, GradientsNearTheLimitNeverLowerTheScale) {
  Trainer trainer;
  trainer.run(50);
  EXPECT_THAT(exponents_after(trainer, 100, {.level = -2}), Each(17));
  EXPECT_EQ(trainer.scaler.skips(), 0U);
}

TEST(Measured, OneSpikeIsForgottenAtAnOctaveInAbout1400Steps) {
  Trainer trainer;
  trainer.run(1, {.level = -2});
  EXPECT_THAT(exponents_after(trainer, 1700), Each(16));
  EXPECT_EQ(exponents_after(trainer, 100).back(), 17);
}

TEST(Measured, AnOverflowThatRecursDropsFurther) {
  Trainer trainer;
  trainer.run(200);
  EXPECT_THAT(exponents_after(trainer, 1, broken_backward), ElementsAre(16));
  trainer.run(10);
  EXPECT_THAT(exponents_after(trainer, 5, broken_backward), ElementsAre(14, 12, 8, 0, -12));
}

TEST(Measured, AStepThatOurOwnDropEmptiedIsSkippedButOnlyOnce) {
  Trainer trainer;
  trainer.run(100);
  trainer.run(6, broken_backward);
  trainer.said();
  EXPECT_EQ(trainer.scaler.step(trainer.evidence(healthy)).reason, Reason::vanished_gradients);
  EXPECT_THAT(trainer.said(), ElementsAre(AllOf(HasSubstr("vanished"), HasSubstr("raised from"))));
  EXPECT_EQ(trainer.run(10), 0);
  EXPECT_EQ(trainer.exponent(), 16);
  EXPECT_THAT(exponents_after(trainer, 5, broken_backward), ElementsAre(14, 13, 12, 11, 10));
}

TEST(Measured, ABurstThatPersistsAtTheFloorIsIncurableAndTheScaleGoesBack) {
  Trainer trainer;
  trainer.run(100);
  trainer.run(20, broken_backward);
  EXPECT_EQ(trainer.run(1), 1);
  EXPECT_EQ(trainer.exponent(), 15);
}

TEST(Measured, ScatteredIncurableBatchesDoNotWearTheScaleAway) {
  for (const int gap : {10, 100, 3000}) {
    Trainer trainer;
    for (int round = 0; round < 60; ++round) {
      trainer.run(1, broken_backward);
      trainer.run(gap);
    }
    EXPECT_GE(trainer.exponent(), 11) << gap;
  }
}

TEST(Measured, BadOpeningBatchesAreForgottenAtOnce) {
  Trainer trainer;
  trainer.run(2, broken_forward);
  EXPECT_THAT(exponents_after(trainer, 4), ElementsAre(12, 13, 14, 15));
}

TEST(Measured, ARepairUndoesTheDescentAndForgivesTheStrikes) {
  Trainer trainer({.patience = 3});
  trainer.run(5, broken_forward);
  EXPECT_TRUE(trainer.scaler.repair());
  EXPECT_EQ(trainer.exponent(), 16);
  EXPECT_EQ(trainer.run(5, broken_forward), 5);
}

TEST(Measured, BurstsWithOnlyARealOverflowBetweenThemDoNotAddUp) {
  Trainer trainer;
  trainer.run(10);
  EXPECT_EQ(trainer.run(31, broken_forward) + trainer.run(1, {.level = 4}) +
                trainer.run(31, broken_forward),
            63);
  EXPECT_EQ(trainer.run(1), 0);
}

TEST(Measured, AHugeGradientThatIsNeverInFp16DoesNotPinTheScale) {
  Trainer from_the_start;
  EXPECT_EQ(from_the_start.run(200, healthy, 1e6), 1);
  EXPECT_EQ(from_the_start.exponent(), 19);

  Trainer after_a_drop;
  after_a_drop.run(1, broken_backward);
  after_a_drop.run(3, healthy, 1000);
  EXPECT_GE(after_a_drop.exponent(), 15);
}

TEST(Measured, ASumOverManyMicroBatchesDoesNotPinTheScale) {
  // From the higher starts, warmup's drop brings the sum back within fp16's range.
  for (const int micro_batches : {16, 1024}) {
    for (int start = 16; start <= 32; ++start) {
      Trainer trainer({.init_scale = std::ldexp(1, start)});
      trainer.run(200, healthy, micro_batches * healthy.gradient_at(1));
      EXPECT_GE(trainer.exponent(), 19) << micro_batches << " from 2^" << start;
    }
  }
}

TEST(Measured, ZeroGradientsAreAppliedAndALongRunOfThemProbesUpward) {
  Trainer trainer({.init_scale = 1});
  const Batch flushed{.level = -33};
  EXPECT_THAT(exponents_after(trainer, 31, flushed), Each(0));
  EXPECT_EQ(trainer.run(300, flushed), 0);
  EXPECT_EQ(trainer.exponent(), 32);
}

TEST(Measured, ALimitThatItCannotSeeIsRarelyRetested) {
  for (const auto& [route, skips] : {std::pair{Route::census, 2}, {Route::flag, 5}}) {
    Trainer trainer;
    EXPECT_EQ(trainer.run(10000, {.level = -10, .hidden = 6, .route = route}), skips);
    EXPECT_EQ(trainer.exponent(), 19);
  }
}

}  // namespace
}  // namespace scalekeeper
