// The public API, call by call.
#include <array>

#include "scalekeeper/accumulator.hpp"
#include "tests/scaler/trainer.hpp"

namespace scalekeeper {
namespace {

TEST(Api, OneMultiplierUnscalesAndClips) {
  Scaler scaler({.init_scale = 1024, .max_norm = 1});
  std::array<float, 2> values{3 * 1024, 4 * 1024};
  const Tensor tensor{values.data(), 2};
  const Decision decision = scaler.step(0.5, {&tensor, 1});
  EXPECT_TRUE(decision.apply());
  EXPECT_EQ(decision.grad_norm, 5);
  cpu::multiply({&tensor, 1}, decision.multiplier);
  EXPECT_THAT(values, ElementsAre(testing::FloatEq(0.6F), testing::FloatEq(0.8F)));
}

TEST(Api, Fp16GradientsAreUnscaledOnlyIntoMasters) {
  Scaler scaler;
  std::uint16_t half = 0x0400;  // 2^-14, which unscales to 2^-30.
  Tensor tensor{&half, 1, DType::fp16, "weight"};
  const Decision decision = scaler.step(0.5, {&tensor, 1});
  EXPECT_THAT([&] { cpu::multiply({&tensor, 1}, decision.multiplier); },
              ThrowsMessage<Fp16InPlace>(HasSubstr("\"weight\") is fp16 and has no master")));
  EXPECT_THROW((void)scaler.unscale(0.5, {&tensor, 1}), Fp16InPlace);
  EXPECT_EQ(half, 0x0400);
  float master = 0;
  tensor.master = &master;
  cpu::multiply({&tensor, 1}, decision.multiplier);
  EXPECT_EQ(master, 0x1p-30F);
}

TEST(Api, ANormBelowTheLimitIsNotClipped) {
  Trainer trainer({.max_norm = 1});
  EXPECT_EQ(trainer.scaler.step(trainer.evidence(healthy)).multiplier, 0x1p-16F);
}

TEST(Api, ASkipGivesItsReasonANormThatIsNotFiniteAndNoMultiplier) {
  Trainer trainer;
  const Decision inf = trainer.scaler.step(trainer.evidence({.gradient = Gradient::inf}));
  EXPECT_EQ(inf.action, Action::skip);
  EXPECT_EQ(inf.reason, Reason::overflow);
  EXPECT_EQ(inf.grad_norm, INFINITY);
  EXPECT_EQ(inf.multiplier, 0);
  EXPECT_TRUE(std::isnan(trainer.scaler.step(trainer.evidence(broken_backward)).grad_norm));
  EXPECT_EQ(trainer.scaler.steps(), 2U);
  EXPECT_EQ(trainer.scaler.skips(), 2U);
}

TEST(Api, AnOverflowFlagIsEnough) {
  Scaler scaler({.growth_interval = 2});
  EXPECT_FALSE(scaler.step(Evidence::of_flag(true)).apply());
  const Decision decision = scaler.step(Evidence::of_flag(false));
  EXPECT_EQ(decision.multiplier, 0x1p-15F);
  EXPECT_TRUE(std::isnan(decision.grad_norm));
  EXPECT_THAT([] { (void)Scaler({.max_norm = 1}).step(Evidence::of_flag(false)); },
              ThrowsMessage<UsageError>(HasSubstr("no norm to clip by")));
}

TEST(Api, ACensusTakenWithoutTheScaleOrFilledInWronglyIsStillChecked) {
  const auto applies = [](const Census& census) {
    return Scaler({.init_scale = 0.5}).step(Evidence::of(1, census)).apply();
  };
  EXPECT_TRUE(applies({.max_abs = 1e38F, .first = {}}));
  for (const float max : {3e38F, NAN, INFINITY, -1.0F})
    EXPECT_FALSE(applies({.max_abs = max, .first = {}})) << max;
  for (const float sum : {NAN, INFINITY, -1.0F})
    EXPECT_FALSE(applies({.sum_squares = sum, .first = {}})) << sum;
}

TEST(Api, AFailureIsThrownAtEveryStepUntilReset) {
  Trainer trainer({.scaling = Scaling::none, .patience = 1});
  for (const Batch& batch : {broken_backward, healthy}) {
    EXPECT_THAT(
        [&] { trainer.run(1, batch); },
        ThrowsMessage<TrainingFailed>(HasSubstr("step 1: training failed (nonfinite_gradients)")));
  }
  trainer.scaler.reset();
  EXPECT_EQ(trainer.run(1), 0);
  EXPECT_EQ(trainer.scaler.steps(), 1U);
}

TEST(Api, ASkipReportSaysWhatWhereAndWhatBecameOfTheScale) {
  Trainer trainer;
  std::array<float, 4> fine{};
  std::array<float, 4> bad{1, NAN, INFINITY, INFINITY};
  const std::array<Tensor, 2> tensors{
      {{fine.data(), 4, DType::fp32, "embed"}, {bad.data(), 4, DType::fp32, "head\n\x1b[2J"}}};
  EXPECT_FALSE(trainer.scaler.step(2.0, tensors).apply());
  EXPECT_THAT(
      trainer.said(),
      ElementsAre(
          R"(step 1: skipped: the gradients have 2 +Inf, 1 NaN (first in "head\n\x1b[2J" at index 1); )"
          "the loss is finite. Scale lowered from 65536 to 16. This is normal while warmup looks "
          "for a scale."));
}

TEST(Api, ALongNameKeepsItsEnd) {
  EXPECT_EQ(TensorName(std::string(500, 'x') + ".bias").view(),
            "..." + std::string(151, 'x') + ".bias");
}

TEST(Api, AHealthyDiscriminatorCannotHideAGeneratorThatNeverSteps) {
  // The discriminator steps five times as often, and would grow the scale at each of them.
  Trainer trainer({.growth_interval = 1, .hysteresis = 2});
  const auto train = [&] {
    for (int step = 0; step < 1000; ++step) {
      (void)trainer.scaler.check(0, trainer.evidence({.level = -30}));
      if (step % 5 == 0) (void)trainer.scaler.check(1, trainer.evidence(broken_backward));
      trainer.scaler.update();
    }
  };
  EXPECT_THAT(train, ThrowsMessage<TrainingFailed>(
                         HasSubstr("optimizer 1: training failed (stuck_at_floor)")));
}

TEST(Api, RanksNameTheOffenderAndCountShardsButNotReplicasTwice) {
  Trainer trainer;
  const Evidence fine = Evidence::of(1, {.sum_squares = 9 * 0x1p32, .max_abs = 1, .first = {}});
  for (const auto& [layout, norm] : {std::pair{Layout::shards, 6.0}, {Layout::replicas, 3.0}}) {
    EXPECT_EQ(Scaler().step(merge(std::vector(4, fine), layout)).grad_norm, norm);
  }
  const std::array ranks{trainer.evidence(healthy).on_rank(0),
                         trainer.evidence({.loss = LossStatus::inf}).on_rank(1),
                         trainer.evidence(broken_backward).on_rank(2)};
  (void)trainer.scaler.step(merge(ranks, Layout::shards));
  EXPECT_THAT(trainer.said(),
              ElementsAre(AllOf(HasSubstr("the loss is Inf on rank 1"),
                                HasSubstr("\"layer.weight\" at index 1 on rank 2"))));
}

TEST(Api, SetScaleRoundsBoundsAndSearchesAgain) {
  Trainer trainer;
  trainer.run(30);
  trainer.said();
  trainer.scaler.set_scale(1000);
  EXPECT_THAT(trainer.said(),
              ElementsAre(HasSubstr("lowered from 65536 to 1024"), HasSubstr("searching")));
  trainer.scaler.set_scale(1e30);
  EXPECT_EQ(trainer.exponent(), 32);
  EXPECT_THROW(trainer.scaler.set_scale(0), ConfigError);
  EXPECT_THROW(Scaler({.scaling = Scaling::none}).set_scale(2), UsageError);
}

TEST(Api, AShorterIntervalTakesEffectAtOnce) {
  Trainer trainer({.growth_interval = 100});
  trainer.run(50);
  trainer.scaler.reconfigure({.growth_interval = 10});
  trainer.run(1);
  EXPECT_EQ(trainer.exponent(), 17);
  EXPECT_THROW(trainer.scaler.reconfigure({.patience = 0}), ConfigError);
  EXPECT_EQ(trainer.run(1), 0);
}

TEST(Api, ScatteredSkipsAreStallingUntilTheyStop) {
  Trainer trainer({.growth_interval = 2});
  trainer.run(60);
  EXPECT_TRUE(trainer.scaler.warns(Warning::stalling));
  trainer.run(64, {.level = -40});
  EXPECT_THAT(trainer.said(Severity::warning),
              ElementsAre(HasSubstr("stalling: the run keeps losing"), HasSubstr("withdrawn")));
}

TEST(Api, AnAccumulatorRefusesCallsOutOfOrder) {
  const Scaler scaler;
  Accumulator accumulator;
  EXPECT_THROW((void)accumulator.finish(scaler), UsageError);
  std::array<float, 3> memory{};
  Tensor tensor{memory.data(), 1, DType::fp32, "w", &memory[1]};
  accumulator.add(scaler, 1, {&tensor, 1});
  tensor.master = &memory[2];
  EXPECT_THROW(accumulator.add(scaler, 1, {&tensor, 1}), UsageError);
}

TEST(Api, TheDefaultSinkIsQuietInAHealthyRunAndShowsTrouble) {
  Scaler scaler;
  testing::internal::CaptureStderr();
  for (const bool overflow : {true, false, true, false})
    (void)scaler.step(Evidence::of_flag(overflow, 1));
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
  testing::internal::CaptureStderr();
  (void)scaler.step(Evidence::of_flag(true, NAN));
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              HasSubstr("scalekeeper: step 5: skipped: the loss is NaN"));
}

}  // namespace
}  // namespace scalekeeper
