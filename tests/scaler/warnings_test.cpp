// Warnings are true, and few.
#include "tests/scaler/trainer.hpp"

namespace scalekeeper {
namespace {

void step_with(Trainer& trainer, double loss, double scaled_norm) {
  const Census census{.sum_squares = scaled_norm * scaled_norm,
                      .max_abs = static_cast<float>(scaled_norm / 4),
                      .first = {}};
  (void)trainer.scaler.step(Evidence::of(loss, census));
}

// Replays the losses and gradient norms of a real run.
std::vector<std::string> warnings_of(const std::string& curve) {
  Trainer trainer({.scaling = Scaling::none});
  std::istringstream rows(read_data("curves/" + curve + ".txt"));
  for (double loss = 0, norm = 0; rows >> loss >> norm;) step_with(trainer, loss, norm);
  EXPECT_GT(trainer.scaler.steps(), 1000U) << curve;
  return trainer.said(Severity::warning);
}

TEST(Diverging, IsQuietOnHealthyRunsWhoseLossOrNormRises) {
  for (const char* curve : {"gan_generator", "gan_discriminator", "policy_gradient",
                            "learned_noise", "unfrozen_layers"})
    EXPECT_THAT(warnings_of(curve), IsEmpty()) << curve;
}

TEST(Diverging, TellsRealDivergences) {
  for (const char* curve : {"rate_jumps", "rate_climbs", "gradient_ascent"})
    EXPECT_THAT(warnings_of(curve), testing::Contains(HasSubstr("diverging: since"))) << curve;
}

TEST(Diverging, IgnoresAStretchOfZeroLossesAndANormThatStepsUpUnderAFlatLoss) {
  Trainer trainer({.scaling = Scaling::none});
  for (int step = 0; step < 2000; ++step) {
    const bool unlabelled = step >= 500 && step < 700;
    step_with(trainer, unlabelled ? 0 : 2 + (0.05 * std::sin(step)),
              unlabelled    ? 0
              : step < 1000 ? 1
                            : 50);
  }
  EXPECT_THAT(trainer.said(Severity::warning), IsEmpty());
}

TEST(Clipping, IsNamedAndTheScaleHoldsUntilItEnds) {
  Trainer trainer;
  for (int step = 0; step < 300; ++step) step_with(trainer, 2, step % 50 == 49 ? 0.5 : 1);
  EXPECT_EQ(trainer.exponent(), 18);
  EXPECT_THAT(trainer.said(Severity::warning), ElementsAre(HasSubstr("call unscale_")));
  trainer.run(1);
  EXPECT_THAT(trainer.said(Severity::warning), ElementsAre(HasSubstr("withdrawn")));
}

TEST(Stalling, ARunThatKeepsLosingBatchesIsToldHoweverFarApartTheyAre) {
  for (const auto& [bad, gap] : {std::pair{broken_forward, 5000}, {broken_backward, 200}}) {
    Trainer trainer;
    for (int round = 0; round < 25; ++round) {
      trainer.run(gap);
      trainer.run(1, bad);
    }
    EXPECT_TRUE(trainer.scaler.warns(Warning::stalling)) << gap;
    trainer.run(9 * gap);
    EXPECT_FALSE(trainer.scaler.warns(Warning::stalling)) << gap;
  }
}

TEST(Stalling, OverflowsThatGrowthExplainsAreNone) {
  Trainer trainer({.growth_interval = 100, .hysteresis = 2});
  EXPECT_GT(trainer.run(5000), 50);
  EXPECT_THAT(trainer.said(Severity::warning), IsEmpty());
}

TEST(RepeatedSkips, AreEachReportedButSummedUpInAFewWarnings) {
  Trainer trainer;
  for (int round = 0; round < 1000; ++round) {
    trainer.run(2);
    trainer.run(1, broken_forward);
  }
  EXPECT_EQ(std::ranges::count(trainer.reports, Report::Kind::skip, &Report::kind), 1000);
  const auto in_full = HasSubstr("The forward pass is at fault");
  EXPECT_THAT(trainer.said(Severity::warning),
              ElementsAre(in_full, in_full, in_full, HasSubstr("stalling"),
                          HasSubstr("10 such skips since step 3"), HasSubstr("100 such skips"),
                          HasSubstr("1000 such skips")));
}

TEST(NeverCleared, ReplacesTheAdviceAboutTheFloor) {
  Trainer trainer;
  const auto train = [&] {
    for (int step = 0; step < 100; ++step) {
      Evidence evidence = trainer.evidence(broken_backward);
      evidence.findings.never_cleared = step > 0;
      (void)trainer.scaler.step(evidence);
    }
  };
  EXPECT_THAT(train, ThrowsMessage<TrainingFailed>(
                         AllOf(HasSubstr("zero_grad"), Not(HasSubstr("Lower or unset")))));
}

}  // namespace
}  // namespace scalekeeper
