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

TEST(Measured, WarmupDropsFastAndThenClimbsToAMarginBelowTheEdge) {
  Trainer trainer({.init_scale = 0x1p32});
  EXPECT_THAT(exponents_after(trainer, 13),
              ElementsAre(20, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 18));
  EXPECT_EQ(trainer.run(19), 0);
  EXPECT_EQ(trainer.scaler.state(), State::stable);
}

TEST(Measured, OneSpikeHardlyMovesTheScaleAndALastingRiseLowersItWithoutASkip) {
  Trainer trainer;
  trainer.run(50);
  EXPECT_THAT(exponents_after(trainer, 1, {.level = -3}), ElementsAre(18));
  EXPECT_THAT(exponents_after(trainer, 6, {.level = -3}), Each(17));
  EXPECT_EQ(trainer.scaler.skips(), 0U);
  // The envelope forgets an octave in 2048 steps.
  EXPECT_THAT(exponents_after(trainer, 2047), Each(17));
  EXPECT_THAT(exponents_after(trainer, 10), Each(18));
}

TEST(Measured, AfterABurstOfNanGradientsItIsBackAtOnceAndThenRetestsTheRest) {
  Trainer trainer;
  trainer.run(100);
  const int usual = trainer.exponent();
  EXPECT_THAT(exponents_after(trainer, 6, broken_backward), ElementsAre(17, 15, 11, 3, -9, -16));
  EXPECT_EQ(trainer.run(10), 1);
  EXPECT_EQ(trainer.exponent(), usual - 1);
  EXPECT_EQ(trainer.run(300), 0);
  EXPECT_EQ(trainer.exponent(), usual);
  // Where the gradients vanished last time says nothing of the next descent.
  EXPECT_THAT(exponents_after(trainer, 6, broken_backward), ElementsAre(17, 15, 11, 3, -9, -16));
}

TEST(Measured, AShortBurstIsUndoneInOneStepWithOrWithoutACensus) {
  for (const Route route : {Route::census, Route::flag}) {
    Trainer trainer;
    trainer.run(30, {.route = route});
    const int usual = trainer.exponent();
    trainer.run(4, {.gradient = Gradient::nan, .route = route});
    EXPECT_EQ(trainer.exponent(), usual - (route == Route::flag ? 4 : 15));
    trainer.run(1, {.route = route});
    EXPECT_EQ(trainer.exponent(), usual - 1);
  }
}

TEST(Measured, AStepThatOurOwnDropEmptiedIsSkippedNotApplied) {
  Trainer trainer;
  trainer.run(100);
  trainer.run(6, broken_backward);
  trainer.said();
  EXPECT_EQ(trainer.scaler.step(trainer.evidence(healthy)).reason, Reason::vanished_gradients);
  EXPECT_THAT(trainer.said(),
              ElementsAre(AllOf(HasSubstr("vanished"),
                                HasSubstr("raised from 1.52587890625e-05 to 131072"))));
}

TEST(Measured, ANarrowWindowIsFoundByBisection) {
  Trainer trainer;
  // Only the scales 2^6 and 2^7 neither overflow nor leave the gradients below 2^-14.
  EXPECT_THAT(exponents_after(trainer, 12, {.level = -20, .hidden = 28}),
              ElementsAre(4, 15, 10, 7, 8, 7, 7, 7, 7, 7, 7, 7));
}

TEST(Measured, WithNoWindowAtAllOvershootsEndInFailureNotInALoop) {
  Trainer trainer;
  EXPECT_THAT([&] { trainer.run(100, {.level = -20, .hidden = 34}); },
              ThrowsMessage<TrainingFailed>(
                  AllOf(HasSubstr("stuck_at_floor"), HasSubstr("No scale fits"))));
}

TEST(Measured, AHugeGradientThatIsNeverInFp16DoesNotPinTheScale) {
  Trainer from_the_start;
  EXPECT_EQ(from_the_start.run(200, healthy, 1e6), 1);
  EXPECT_EQ(from_the_start.exponent(), 19);

  Trainer after_an_overflow({.init_scale = 0x1p24});
  after_an_overflow.run(100);
  for (int step = 0; step < 1000; ++step) {
    after_an_overflow.run(1, healthy, step % 2 == 0 ? 1e6 : 0);
    ASSERT_GE(after_an_overflow.exponent(), 17);
  }
}

TEST(Measured, ASumOverManyMicroBatchesDoesNotPinTheScale) {
  // From the higher starts, warmup's drop brings the sum back within fp16's range.
  for (const int micro_batches : {16, 1024}) {
    for (int start = 16; start <= 32; ++start) {
      Trainer trainer({.init_scale = std::ldexp(1, start)});
      trainer.run(100, healthy, micro_batches * healthy.gradient_at(1));
      EXPECT_EQ(trainer.exponent(), 19) << micro_batches << " from 2^" << start;
    }
  }
}

TEST(Measured, WhatItSeesTakesTheScaleBelowItsStartOnlyAfterARealOverflow) {
  Trainer trainer;
  const Batch close_to_the_edge{.level = -1};
  EXPECT_THAT(exponents_after(trainer, 100, close_to_the_edge), Each(16));
  trainer.run(1, broken_backward);
  trainer.run(1, close_to_the_edge);
  EXPECT_EQ(trainer.exponent(), 14);
}

TEST(Measured, ZeroGradientsAreAppliedAndDoNotMoveTheScale) {
  Trainer trainer;
  EXPECT_THAT(exponents_after(trainer, 50, {.gradient = Gradient::zero}), Each(16));
  trainer.run(1, broken_backward);
  trainer.run(50);
  const int usual = trainer.exponent();
  EXPECT_THAT(exponents_after(trainer, 10000, {.gradient = Gradient::zero}), Each(usual));
  EXPECT_EQ(trainer.scaler.skips(), 1U);
}

TEST(Measured, ALimitThatItCannotSeeIsRetestedMoreAndMoreRarely) {
  for (const Route route : {Route::census, Route::flag}) {
    Trainer trainer;
    const Batch batch{.level = -10, .hidden = 6, .route = route};
    std::vector<int> skipped_at;
    for (int step = 1; step <= 10000; ++step) {
      if (trainer.run(1, batch) > 0) skipped_at.push_back(step);
    }
    EXPECT_THAT(skipped_at, ElementsAre(5, 262, 1287, 5384, 9481));
    EXPECT_EQ(trainer.exponent(), 19);
  }
}

TEST(Measured, AFailedLeapReturnsToTheScaleThatWorked) {
  Trainer trainer;
  trainer.run(100);
  EXPECT_THAT(exponents_after(trainer, 8, {.hidden = 8}),
              ElementsAre(17, 15, 11, 17, 11, 12, 11, 11));
}

TEST(Measured, AnOverflowAtAHeldScaleTeachesALowerEdgeWhichItThenForgets) {
  Trainer trainer;
  trainer.run(100);
  trainer.run(1, broken_backward);
  trainer.run(2000);
  EXPECT_EQ(trainer.exponent(), 16);
  trainer.run(4000);
  EXPECT_EQ(trainer.exponent(), 17);
  trainer.run(200);
  EXPECT_EQ(trainer.exponent(), 18);
}

TEST(Measured, RegularBadBatchesDoNotWearTheScaleAway) {
  Trainer trainer;
  for (int round = 0; round < 100; ++round) {
    trainer.run(100);
    trainer.run(1, broken_backward);
  }
  EXPECT_GE(trainer.scaler.scale() * healthy.gradient_at(1), 0.5);
}

}  // namespace
}  // namespace scalekeeper
