// Five situations that people have brought to DeepSpeed's tracker, and what happens in them here.
#include <array>

#include "kernels/scalar.hpp"
#include "scalekeeper/accumulator.hpp"
#include "scalekeeper/deepspeed.hpp"
#include "tests/scaler/trainer.hpp"

namespace scalekeeper {
namespace {

Config from_deepspeed(const std::string& keys) {
  return read_deepspeed_config(R"({"fp16": {"enabled": true, )" + keys + "}}").config;
}

// The scale has settled, and then the model's forward pass breaks.

TEST(LossTurnsNan, TheRunStopsAndBlamesTheForwardPassWithNoSecondSearch) {
  Trainer trainer({.init_scale = 0x1p32});
  trainer.run(40);
  const float settled = trainer.scaler.scale();
  trainer.said();

  EXPECT_EQ(trainer.run(31, broken_forward), 31);
  EXPECT_EQ(trainer.scaler.state(), State::stable);
  EXPECT_THAT(trainer.said(), Each(AllOf(HasSubstr("the loss is NaN"), HasSubstr("Scale kept"))));
  EXPECT_THAT([&] { trainer.run(1, broken_forward); },
              ThrowsMessage<TrainingFailed>(HasSubstr("The forward pass is at fault")));
  EXPECT_EQ(trainer.scaler.cause(), Cause::nonfinite_loss);
  EXPECT_EQ(trainer.scaler.scale(), settled);
}

TEST(LossTurnsNan, OneSuchBatchIsOnlySkipped) {
  Trainer trainer;
  trainer.run(40);
  for (int round = 0; round < 20; ++round)
    EXPECT_EQ(trainer.run(1, broken_forward) + trainer.run(1), 1);
  EXPECT_EQ(trainer.exponent(), 17);
}

TEST(LossTurnsNan, WithFiniteGradientsTrainingGoesOnUnderAWarning) {
  Trainer trainer({.init_scale = 0x1p32});
  EXPECT_EQ(trainer.run(50, {.loss = LossStatus::inf}), 2);
  EXPECT_THAT(trainer.said(Severity::warning).back(),
              HasSubstr("loss_not_finite: the loss is Inf, but the gradients are finite"));
  // Such a loss says nothing about a real overflow, which lowers the scale as usual.
  EXPECT_EQ(trainer.run(50, {.loss = LossStatus::inf, .level = 4}), 3);
  trainer.said();
  trainer.run(100, {.level = 4});
  EXPECT_THAT(trainer.said(Severity::warning),
              ElementsAre(HasSubstr("loss_not_finite warning is withdrawn")));
}

// Overflow lines that say "from 65536 to 65536" and "from 1 to 1", for ever.

TEST(MisleadingLines, EachChangeIsToldOnceHysteresisHoldsAndTheFloorEndsTheRun) {
  Trainer trainer(
      from_deepspeed(R"("initial_scale_power": 2, "hysteresis": 2, "min_loss_scale": 1)"));
  EXPECT_THROW(trainer.run(100, {.gradient = Gradient::inf}), TrainingFailed);
  const std::vector<std::string> said = trainer.said();
  ASSERT_EQ(said.size(), 35U);
  EXPECT_THAT(said[0], HasSubstr("Scale held at 4 by hysteresis (1 left)."));
  EXPECT_THAT(said[1], HasSubstr("Scale lowered from 4 to 2."));
  EXPECT_THAT(said[2], HasSubstr("Scale lowered from 2 to 1."));
  EXPECT_THAT(std::vector(said.begin() + 3, said.end()),
              Each(AllOf(HasSubstr("at its floor"), Not(HasSubstr("lowered")))));
}

TEST(MisleadingLines, AScaleThatIsTooLowGoesUp) {
  Trainer trainer(from_deepspeed(R"("initial_scale_power": 0)"));
  EXPECT_EQ(trainer.run(40), 0);
  EXPECT_EQ(trainer.exponent(), 17);
  EXPECT_THAT(trainer.said().front(), HasSubstr("Scale raised from 1 to 2."));
}

// A summed loss whose gradients overflow fp16 at scale 1: 40 micro-batches on each of 3 ranks.

class SummedLoss {
 public:
  static constexpr float gradient = 200'000;

  explicit SummedLoss(const Config& config)
      : ranks_{Trainer(config), Trainer(config), Trainer(config)} {}

  // The summed gradient that the optimizer gets, or 0 on a skip.
  float step() {
    std::array<Evidence, 3> evidence;
    std::array<Accumulator, 3> accumulators;
    std::array<float, 3> masters{};
    for (std::size_t r = 0; r < 3; ++r) {
      for (int micro = 0; micro < 40; ++micro) {
        auto half = static_cast<std::uint16_t>(
            scalar::narrow(DType::fp16, gradient * ranks_[r].scaler.scale()));
        const Tensor tensor{&half, 1, DType::fp16, "decoder.weight", &masters[r]};
        accumulators[r].add(ranks_[r].scaler, 9e6, {&tensor, 1});
      }
    }
    masters.fill(masters[0] + masters[1] + masters[2]);
    for (std::uint32_t r = 0; r < 3; ++r)
      evidence[r] = accumulators[r].finish(ranks_[r].scaler).on_rank(r);
    Decision decision;
    for (Trainer& rank : ranks_) decision = rank.scaler.step(merge(evidence, Layout::replicas));
    return decision.apply() ? masters[0] * decision.multiplier : 0;
  }

  std::array<Trainer, 3>& ranks() { return ranks_; }

 private:
  std::array<Trainer, 3> ranks_;
};

TEST(OverflowAtScaleOne, ByDefaultTrainingGoesOnBelowOne) {
  SummedLoss run(from_deepspeed(R"("loss_scale": 0)"));
  EXPECT_EQ(run.step() + run.step(), 0);
  for (int step = 0; step < 40; ++step)
    EXPECT_NEAR(run.step() / (120 * SummedLoss::gradient), 1, 1e-3);
  for (Trainer& rank : run.ranks()) {
    EXPECT_EQ(rank.scaler.scale(), 0.0625);
    EXPECT_THAT(rank.said(Severity::warning), ElementsAre(HasSubstr("scale_below_one")));
  }
}

TEST(OverflowAtScaleOne, WithAFloorOfOneEveryRankStopsAndNamesThatSetting) {
  Config config = from_deepspeed(R"("min_loss_scale": 1)");
  config.on_failure = OnFailure::return_decision;
  SummedLoss run(config);
  for (int step = 0; step < 34; ++step) EXPECT_EQ(run.step(), 0);
  for (Trainer& rank : run.ranks()) {
    EXPECT_THAT(rank.said(Severity::error),
                ElementsAre(AllOf(HasSubstr("step 34: training failed (stuck_at_floor)"),
                                  HasSubstr("unset min_loss_scale"))));
  }
}

// A learning rate that is too high: the loss jumps, and the scale slides from 32768 to 1024.

TEST(HighLearningRate, AWarningGivesTheStepAndIsWithdrawnOnRecovery) {
  Trainer trainer(from_deepspeed(R"("initial_scale_power": 15, "loss_scale_window": 1000)"));
  const auto train = [&](int steps, double loss, int level) {
    for (int step = 0; step < steps; ++step) {
      Evidence evidence = trainer.evidence({.level = level});
      evidence.findings.loss = loss + (0.1 * std::sin(step));
      (void)trainer.scaler.step(evidence);
    }
  };
  for (const double loss : {10.0, 6.0, 4.0, 2.5, 2.0}) train(100, loss, 0);
  for (int level = 1; level <= 5; ++level) train(20, 7, level);
  EXPECT_EQ(trainer.scaler.scale(), 1024);
  EXPECT_THAT(trainer.said(Severity::warning),
              ElementsAre(AllOf(HasSubstr("diverging: since step 501 the loss"),
                                HasSubstr("learning rate"), HasSubstr("checkpoint"))));
  train(40, 2.1, 0);
  EXPECT_THAT(trainer.said(Severity::warning),
              ElementsAre(HasSubstr("diverging warning is withdrawn")));
}

TEST(HighLearningRate, AGradientNormThatExplodesUnderAFlatLossWarnsToo) {
  Trainer trainer({.scaling = Scaling::none});
  trainer.run(100);
  trainer.run(30, {.level = 4});
  EXPECT_THAT(trainer.said(Severity::warning),
              ElementsAre(HasSubstr("since step 101 the gradient norm")));
}

// Training in bf16 or fp32, where there is no scale, and an all-reduce in fp16.

TEST(NoScaleInUse, MessagesTellInfFromNanAndLossFromGradientsAndMentionNoScale) {
  Trainer trainer({.scaling = Scaling::none, .patience = 3});
  trainer.run(1, {.gradient = Gradient::inf});
  trainer.run(1, broken_backward);
  EXPECT_THROW(trainer.run(1, {.loss = LossStatus::inf, .gradient = Gradient::nan}),
               TrainingFailed);
  const std::vector<std::string> said = trainer.said();
  EXPECT_THAT(said, ElementsAre(AllOf(HasSubstr("have 1 -Inf"), HasSubstr("the loss is finite")),
                                AllOf(HasSubstr("have 1 NaN"), Not(HasSubstr("Inf"))),
                                HasSubstr("the loss is Inf, and the gradients have 1 NaN")));
  EXPECT_THAT(said, Each(Not(HasSubstr("cale"))));
}

TEST(NoScaleInUse, ANarrowReductionIsWarnedOfInTheConfig) {
  const auto notices = [](bool bf16, const std::string& type) {
    return read_deepspeed_config(std::string(R"({"bf16": {"enabled": )") +
                                 (bf16 ? "true" : "false") + R"(}, "communication_data_type": ")" +
                                 type + "\"}")
        .notices;
  };
  for (const bool bf16 : {true, false}) {
    EXPECT_THAT(notices(bf16, "fp16"),
                ElementsAre(AllOf(HasSubstr("become Inf"), HasSubstr("set it to fp32"))));
    EXPECT_THAT(notices(bf16, "bf16"),
                ElementsAre(AllOf(HasSubstr("loses precision"), HasSubstr("set it to fp32"))));
    EXPECT_THAT(notices(bf16, "fp32"), IsEmpty());
  }
}

TEST(NoScaleInUse, AGradientThatTheReductionMadeInfiniteIsReportedAsSuch) {
  Trainer trainer({.scaling = Scaling::none, .patience = 1});
  float gradient = 1e8;
  const Tensor tensor{&gradient, 1, DType::fp32, "a"};
  const Census before = cpu::census({&tensor, 1});
  gradient = scalar::widen(DType::fp16, scalar::narrow(DType::fp16, gradient));
  EXPECT_THAT(
      [&] {
        (void)trainer.scaler.step(trainer.scaler.measure(1, {&tensor, 1}).before_reduction(before));
      },
      ThrowsMessage<TrainingFailed>(
          AllOf(HasSubstr("finite before the all-reduce"), HasSubstr("in fp32"))));
  EXPECT_EQ(trainer.scaler.cause(), Cause::reduction_overflow);
}

}  // namespace
}  // namespace scalekeeper
