// Stalling, false alarms, runs that are not healthy, and the figures.
#include "tests/analysis/logs.hpp"

namespace scalekeeper::analysis {
namespace {

TEST(ExplainVerdict, LosingMoreThanATenthOfTheRecentStepsIsStalling) {
  EXPECT_EQ(gist(skipping_one_in(8, 1, 300)), "stalling 37 1024");
  EXPECT_EQ(gist(skipping_one_in(12, 1, 301)), "healthy 25 1024");
  EXPECT_EQ(verdict(skipping_one_in(2, 1, 300) + skipping_one_in(99, 301, 500)), "healthy");
  EXPECT_EQ(verdict(skipping_one_in(999, 1, 5000) + skipping_one_in(4, 5001, 5101)), "stalling");
  EXPECT_EQ(gist(skipping_one_in(1, 1, 20) + skipping_one_in(999, 21, 60)), "healthy 20 1024");
}

TEST(ExplainVerdict, StallingShowsInCountersLinesAndSamples) {
  EXPECT_EQ(
      verdict(for_steps(
          1, 30,
          [](int n) { return fmt::format("step={}, skipped={}, lr=[0.1]\n", 10 * n, 3 * n); })),
      "stalling");
  for (const char* trouble : {"NaN gradients, skipping this step\n", "loss is NaN, skipping\n"}) {
    EXPECT_EQ(verdict(for_steps(1, 200,
                                [&](int n) {
                                  return (n * n % 7 < 2 ? trouble : "") +
                                         lines("step {n} loss {loss}", n, n);
                                })),
              "stalling")
        << trouble;
  }
  EXPECT_EQ(verdict(training + lines("step {n} loss {loss} skipped_steps={n}", 31, 60)),
            "stalling");
  EXPECT_EQ(verdict(for_steps(11, 200,
                              [](int n) {
                                return (n % 4 == 0 ? "NaN gradients, skipping\n" : "") +
                                       lines("step {n} loss 2.0{n}", n, n);
                              })),
            "stalling");
  // It ends in two bad losses, as it has done many times before.
  EXPECT_EQ(verdict(for_steps(
                1, 101,
                [](int n) {
                  return lines(n % 3 == 0 ? "step {n} loss {loss}" : "step {n} loss nan", n, n);
                })),
            "stalling");
}

TEST(ExplainVerdict, ANewLaunchIsNoDivergenceButANewEpochHidesNone) {
  const std::string higher =
      for_steps(1, 30, [](int n) { return fmt::format("step {} loss {}\n", n, 20 - (0.2 * n)); });
  EXPECT_EQ(verdict(training + higher), "healthy");
  EXPECT_EQ(verdict(training + lines("step {n} loss 20.{n}1", 1, 30)), "inconclusive");
  EXPECT_EQ(verdict(lines("epoch 1 step {n} loss {loss}", 1, 30) +
                    lines("epoch 2 step {n} loss 20.{n}1", 1, 30)),
            "diverging");
  EXPECT_EQ(verdict(lines("epoch {n} loss {loss}", 1, 30) + lines("epoch {n} loss 15.{n}1", 1, 30)),
            "healthy");
}

TEST(ExplainVerdict, ALeapAtTheVeryEndIsNotHealthy) {
  const std::string start = lines("step {n} loss {loss} grad_norm 1.{n}1", 1, 60);
  for (const char* leap :
       {"step 61 loss 65504 grad_norm 1.5\n", "step 61 loss 2.0 grad_norm 1e30\n"}) {
    EXPECT_EQ(verdict(start + leap), "inconclusive") << leap;
    EXPECT_EQ(verdict(start + leap + lines("step {n} loss {loss} grad_norm 1.{n}1", 62, 70)),
              "healthy")
        << leap;
  }
  EXPECT_EQ(verdict(start + "step 61 loss 5 grad_norm 90"), "healthy");
}

TEST(ExplainVerdict, ALossThatHasDoubledIsNeverHealthy) {
  for (const int steps : {12, 40, 250, 3000}) {
    const auto line = [&](int n) {
      return fmt::format("step {} loss {}\n", n, 1 + (3.0 * n / steps));
    };
    EXPECT_NE(verdict(for_steps(1, steps, line)), "healthy") << steps;
  }
}

TEST(ExplainVerdict, ALossThatStartsAtZeroCanStillDiverge) {
  const std::string start = lines("step {n} loss 0.0 grad_norm 0.{n}1", 1, 30);
  EXPECT_EQ(verdict(start + lines("step {n} loss 0.00{n}1 grad_norm 0.{n}1", 31, 90)), "healthy");
  EXPECT_EQ(verdict(start + lines("step {n} loss {n}.5 grad_norm 0.{n}1", 31, 90)), "diverging");
}

TEST(ExplainVerdict, ZerosBeforeTheFirstLossAreNoTrouble) {
  for (const std::string norm : {"", " grad_norm 0.0", " grad_norm 0.{n}1", "\ngrad_norm 0.{n}1"}) {
    const std::string zeros = lines("step {n} loss 0.0" + norm, 1, 300);
    for (const int steps : {10, 30, 300}) {
      const std::string log = zeros + for_steps(1, steps, [](int n) {
                                return fmt::format("step {} loss {} grad_norm 1.{}1\n", 300 + n,
                                                   2 + (3 / (1 + (0.1 * n))), n);
                              });
      EXPECT_EQ(gist(log), "healthy 0 NA") << norm << steps;
      EXPECT_THAT(findings(log), testing::Not(HasSubstr("not finite")));
    }
    const std::string small_or_zero = for_steps(301, 341, [&](int n) {
      return lines(n % 3 == 0 ? "step {n} loss 0.0" : "step {n} loss 0.000{n}", n, n);
    });
    EXPECT_EQ(verdict(zeros + small_or_zero), "healthy") << norm;
    EXPECT_EQ(verdict(zeros + lines("step {n} loss 900.{n}", 301, 400)), "inconclusive") << norm;
    EXPECT_EQ(verdict(zeros + lines("step {n} loss 0.0 grad_norm nan", 301, 305)),
              "nonfinite_loss");
  }
  EXPECT_EQ(verdict(lines("step {n} loss 0.0", 1, 300)), "inconclusive");
  EXPECT_EQ(verdict(lines("{{'loss': 0.0, 'learning_rate': 0.0}}", 1, 9)), "nonfinite_loss");
}

TEST(ExplainVerdict, ZerosThatTheLossComesBackFromAreNeitherLostStepsNorHealthy) {
  const std::string gap = training + lines("step {n} loss 0.0", 31, 50);
  EXPECT_EQ(verdict(gap), "nonfinite_loss");
  EXPECT_EQ(verdict(gap + lines("step {n} loss {loss}", 51, 60)), "inconclusive");
  EXPECT_EQ(verdict(gap + lines("step {n} loss {loss}", 51, 99)), "healthy");
  EXPECT_EQ(verdict(for_steps(
                1, 200,
                [](int n) {
                  return lines(n % 3 == 0 ? "step {n} loss 0.0" : "step {n} loss {loss}", n, n);
                })),
            "inconclusive");
}

TEST(ExplainVerdict, ARunThatLearnsNothingIsNotHealthy) {
  for (const std::string& text :
       {training + lines("step {n} loss 0.0 grad_norm 0.0", 31, 35),
        lines("step {n} loss 2.0{n} grad_norm 1.{n}", 11, 30) +
            lines("step {n} loss 2.0{n} grad_norm 1.3", 31, 50),
        lines("{{'loss': 2.0{n}, 'learning_rate': 0.0}}", 11, 30),
        lines("step {n} loss 1.{n}e20", 11, 30), lines("step {n} loss 1e{n}", 1, 5),
        training + lines("step {n} loss 2.0{n} skipped=1", 31, 40), for_steps(11, 99, [](int n) {
          return (n % 7 == 0 ? "NaN gradients, skipping\n" : "") + lines("loss {loss}", n, n);
        })}) {
    EXPECT_EQ(verdict(text), "inconclusive") << text;
  }
  EXPECT_EQ(verdict(lines("step {n} loss {loss} skipped_steps=3", 1, 30)), "healthy");
  EXPECT_EQ(verdict(training + lines("step {n} loss 2.0{n} grad_norm 0.0", 31, 40)),
            "inconclusive");
  EXPECT_EQ(verdict(training + lines("step {n} loss 2.0{n} scale {to}", 31, 40)), "stuck_at_floor");
  EXPECT_EQ(verdict(for_steps(1, 30,
                              [](int n) {
                                return lines(n < 9 ? "step {n} loss nan" : "step {n} loss {loss}",
                                             40 - n, 40 - n);
                              })),
            "inconclusive");
}

TEST(ExplainVerdict, AScaleThatWasRoundedIsNotTheScale) {
  const std::string skip =
      "NOTE: gradient overflow detected, ignoring gradient, setting loss scale to: 0.00390625\n";
  for (const char* shown : {"0", "0.004"}) {
    EXPECT_EQ(
        gist(skip +
             lines(std::string("| loss {loss} | num_updates {tens} | loss_scale ") + shown, 1, 9)),
        "healthy 1 0.00390625");
  }
  EXPECT_EQ(gist(lines("| loss {loss} | num_updates {tens} | loss_scale 0", 1, 9)),
            "inconclusive 0 NA");
}

TEST(ExplainVerdict, StepsThatNothingGuardedWereApplied) {
  const std::string ruined = training + "step 31 loss 2.0 grad_norm inf\n" +
                             lines("step {n} loss nan grad_norm nan", 32, 40);
  EXPECT_EQ(gist(ruined), "nonfinite_loss 0 NA");
  EXPECT_THAT(findings(ruined),
              AllOf(HasSubstr("so they were applied"), testing::Not(HasSubstr("were skipped"))));
}

TEST(ExplainVerdict, TheNormsAxisHasDecimalTicks) {
  const auto picture = [](const char* norm) {
    return plot(explained(lines(std::string("step {n} loss 2 grad_norm ") + norm, 1, 9)), "log");
  };
  EXPECT_THAT(picture("0.5{n}"),
              AllOf(HasSubstr(">0.52<"), HasSubstr(">0.58<"), testing::Not(HasSubstr("2^"))));
  EXPECT_THAT(picture("{n}{n}.5"), AllOf(HasSubstr(">20<"), HasSubstr(">50<")));
  EXPECT_THAT(picture("1e{n}"), AllOf(HasSubstr(">100<"), HasSubstr(">10000<")));
}

TEST(ExplainVerdict, ANewEpochIsNoNewLaunchThoughTheLossIsBackAtItsStart) {
  const auto loss = [](int n) { return n == 0 ? 2.3 : (n < 110 ? 0.3 : 2.3) + (0.01 * (n % 7)); };
  const auto bar = [&](int n, int done) {
    return fmt::format("Epoch {}: 9%| | {}/20 [00:01<00:09, 9.1it/s, loss={}]\n", n / 20, done,
                       loss(n));
  };
  for (const std::string& log :
       {for_steps(0, 199,
                  [&](int n) { return bar(n, (n % 20) + 1) + (n % 20 == 19 ? bar(n, 0) : ""); }),
        for_steps(0, 199,
                  [&](int n) { return fmt::format("batch {} loss {}\n", n % 20, loss(n)); })}) {
    EXPECT_THAT(findings(log), testing::Not(HasSubstr("restart")));
    EXPECT_EQ(verdict(log), "diverging");
  }
}

TEST(ExplainVerdict, AFrozenEvaluationLossRulesOutHealthy) {
  const std::string moving = lines("epoch {n} loss {loss} val_loss {loss}", 1, 10);
  EXPECT_EQ(verdict(moving + lines("epoch {n} loss {loss} val_loss 2.0123", 11, 20)),
            "inconclusive");
  EXPECT_EQ(verdict(moving + lines("epoch {n} loss {loss} val_loss 2.1", 11, 20)), "healthy");
  // Each step's line shows the latest evaluation.
  for (const int last : {19, 99}) {
    EXPECT_EQ(verdict(for_steps(1, last,
                                [](int n) {
                                  return fmt::format("step {} loss {} val_loss 2.0{}5\n", n,
                                                     2 + (1.0 / n), 9 - (n / 20));
                                })),
              "healthy");
  }
}

TEST(ExplainVerdict, ALossUnderAnEvaluationsHeadingIsNotOneOfTraining) {
  const std::string log =
      lines("loss: {loss}\nTest Error: \n Accuracy: 8.2%, Avg loss: nan", 1, 20);
  EXPECT_EQ(explained(log).run.bad_losses.count, 0);
  EXPECT_THAT(findings(log), HasSubstr("The last evaluation is not finite, at line 60"));
  EXPECT_EQ(verdict(training + lines("Validation:\nstep {n} loss nan", 31, 33)), "nonfinite_loss");
}

TEST(ExplainVerdict, ALastNormThatIsNotFiniteNeedsSomethingThatSkipsIt) {
  const std::string start = lines("step {n} loss {loss} grad_norm 1.{n}", 1, 30);
  const std::string end = "step 31 loss 2 grad_norm nan\n";
  EXPECT_EQ(verdict(start + end), "inconclusive");
  EXPECT_EQ(verdict(lines(apex_skip, 1, 1) + start + end), "healthy");
}

TEST(ExplainVerdict, NormsThatTurnToNullRuleOutHealthy) {
  const std::string with = R"({{"step": {n}, "loss": {loss}, "grad_norm": 1.{n}}})";
  const std::string without = R"({{"step": {n}, "loss": {loss}, "grad_norm": null}})";
  EXPECT_EQ(verdict(lines(with, 1, 20) + lines(without, 21, 30)), "inconclusive");
  EXPECT_EQ(verdict("step,loss,grad_norm\n" + lines("{n},{loss},1.{n}", 1, 20) +
                    lines("{n},{loss},", 21, 30)),
            "inconclusive");
  EXPECT_EQ(verdict(lines(without, 1, 30)), "healthy");
  EXPECT_EQ(
      verdict(for_steps(1, 39, [&](int n) { return lines(n % 10 == 0 ? with : without, n, n); })),
      "healthy");
}

TEST(ExplainVerdict, ALossThatBlewUpOrIsLargeMustEndLowerThanItBegan) {
  const auto log = [](double first, double second, double rest) {
    return verdict(for_steps(1, 200, [&](int n) {
      return fmt::format("step {} loss {}\n", n,
                         n == 1   ? first
                         : n == 2 ? second
                                  : rest * (1 + (0.01 * (n % 5))));
    }));
  };
  EXPECT_EQ(log(2.3, 17000, 2.4), "inconclusive");
  EXPECT_EQ(log(390, 400, 400), "inconclusive");
  EXPECT_EQ(log(2.3, 17000, 0.4), "healthy");
  EXPECT_EQ(log(390, 300, 100), "healthy");
  EXPECT_EQ(log(2.3, 2.4, 2.3), "healthy");
  EXPECT_EQ(log(0.01, 50, 0.01), "healthy");
}

TEST(ExplainVerdict, APlannedStopBesideANaNIsNoAbort) {
  EXPECT_EQ(verdict(training + "step 31 loss=nan]`Trainer.fit` stopped: `max_epochs=10` reached."),
            "inconclusive");
  EXPECT_EQ(verdict(training + "step 31 loss=nan, stopping"), "nonfinite_loss");
  EXPECT_EQ(verdict(training + "The loss reached NaN, stopping"), "nonfinite_loss");
}

TEST(ExplainVerdict, AMeanThatIsNaNBesideAFiniteLossIsNoBadLoss) {
  for (const char* line :
       {"step {n} avg_loss nan loss {loss}", "step {n} loss={loss} epoch_loss=nan",
        "step {n} train_loss_step={loss}, train_loss_epoch=nan.0]"}) {
    const std::string log = lines(line, 1, 30);
    EXPECT_EQ(explained(log).run.bad_losses.count, 0) << line;
    EXPECT_EQ(verdict(log), "inconclusive") << line;
    EXPECT_EQ(verdict(log + lines("step {n} loss {loss}", 31, 35)), "healthy") << line;
  }
  EXPECT_EQ(verdict(training + lines("step {n} avg_loss nan loss nan", 31, 33)), "nonfinite_loss");
}

TEST(ExplainVerdict, ASkipInBothOurMessagesAndOurCountersIsCountedOnce) {
  const auto metrics = [](int step, const char* loss) {
    return fmt::format(
        "{{'loss': {}, 'grad_norm': {}, 'learning_rate': 0.1, 'scalekeeper/steps': {}, "
        "'scalekeeper/skips': {}}}\n",
        loss, step > 41 ? "nan" : "1.5", step, std::max(step - 41, 0));
  };
  const std::string log =
      for_steps(1, 4, [&](int n) { return metrics(10 * n, "2.5"); }) +
      lines("step {n}: skipped: the loss is NaN.", 42, 44) + metrics(50, "1.2") +
      "step 51: skipped: the loss is NaN. That makes 10 such skips since step 42.\n" +
      metrics(60, "0") + metrics(70, "0") +
      "step 73: training failed (nonfinite_loss) after 32 incurable skips\n";
  EXPECT_EQ(gist(log), "nonfinite_loss 31 NA");
  EXPECT_THAT(findings(log),
              AllOf(HasSubstr("31 steps in a row were skipped from step 42"),
                    testing::Not(HasSubstr("applied")), testing::Not(HasSubstr("recovered"))));
}

TEST(ExplainVerdict, ALaunchThatDiedNeitherRecoveredNorSkipped) {
  const std::string good = lines("epoch {n} loss {loss} grad_norm 1.{n}", 1, 30);
  const std::string log = good + lines("epoch {n} loss nan grad_norm nan", 31, 41) + good;
  EXPECT_EQ(gist(log), "healthy 0 NA");
  EXPECT_THAT(findings(log),
              AllOf(HasSubstr("An earlier launch ended in 11 losses"),
                    testing::Not(testing::ContainsRegex("recovered|went on|scaler"))));
}

TEST(ExplainVerdict, AScaleThatFallsUntilItIsPrintedAsZeroIsNotItsLastValue) {
  const std::string log = lines("step {tens} loss {loss} gnorm 1.{n} amp_scale 64.0", 1, 20) +
                          "step 210 loss 2.05 gnorm nan amp_scale 0.1\n" +
                          lines("step {tens} loss 2.05 gnorm nan amp_scale 0.0", 22, 40);
  EXPECT_EQ(gist(log), "stuck_at_floor 20 NA");
  EXPECT_THAT(findings(log), HasSubstr("fallen from 64 until the log rounds it to 0"));
}

}  // namespace
}  // namespace scalekeeper::analysis
