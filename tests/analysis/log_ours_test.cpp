// Our own record and messages.
#include <functional>

#include "tests/analysis/logs.hpp"

namespace scalekeeper::analysis {
namespace {

TEST(ExplainOurs, ARecordThatEndsUnderTheWarningIsStalling) {
  const std::string warned =
      skipping_one_in(20, 1, 200) +
      record(201, false, 2, R"(, "warnings": ["scale_below_one", "stalling"])");
  EXPECT_EQ(verdict(warned), "stalling");
  EXPECT_EQ(verdict(warned + record(202, false, 2, R"(, "warnings": ["diverging", "stalling"])")),
            "diverging");
  EXPECT_EQ(verdict(warned + record(202, false, 2, R"(, "warnings": ["clipped_while_scaled"])")),
            "inconclusive");
  EXPECT_EQ(verdict(warned + record(202, false, 2.01)), "healthy");
}

TEST(ExplainOurs, AnOptimizerThatDoesNotRunIsNoOverflow) {
  const auto unstepped = [](int first, int last) {
    return for_steps(first, last, [](int n) {
      return record(n, true, 2 + (1.0 / n), R"(, "reason": "optimizer_did_not_step")");
    });
  };
  const std::string good = skipping_one_in(999, 1, 100);
  EXPECT_EQ(gist(unstepped(1, 200)), "stalling 200 1024");
  EXPECT_THAT(explained(good + unstepped(101, 140)).summary, HasSubstr("optimizer does not run"));
  EXPECT_EQ(verdict(good + unstepped(101, 103)), "inconclusive");
  const std::string recovered = good + unstepped(101, 140) + skipping_one_in(999, 141, 400);
  EXPECT_EQ(gist(recovered), "healthy 40 1024");
  EXPECT_THAT(findings(recovered),
              AllOf(HasSubstr("40 steps had finite gradients"), testing::Not(HasSubstr("lower"))));
}

// What the live scaler prints, with a script's own line for each step. It ends at a failure.
struct Live {
  std::string log;
  std::uint64_t skips = 0;
  std::optional<std::uint64_t> failed_at;
  double scale = 0;
};

Live run_live(int steps, const std::function<Evidence(int)>& evidence_at,
              Severity least = Severity::info) {
  Live live;
  Config config;
  config.on_failure = OnFailure::return_decision;
  Scaler scaler(config, [&](const Report& report) {
    if (report.severity() >= least) live.log += report.message() + "\n";
  });
  for (int n = 1; n <= steps && !live.failed_at; ++n) {
    const Decision decision = scaler.step(evidence_at(n));
    if (decision.action == Action::failed) {
      live.failed_at = n;
    } else if (decision.apply()) {
      live.log += lines("step {n} loss {loss}", n, n);
    } else {
      ++live.skips;
    }
  }
  live.scale = scaler.scale();
  return live;
}

TEST(ExplainOurs, AgreesWithTheLiveScalersMessages) {
  const std::vector<std::pair<std::string, std::function<Evidence(int)>>> runs{
      {"healthy", [](int n) { return Evidence::of_flag(n < 4 || n == 200, 2); }},
      {"healthy", [](int n) { return Evidence::of_flag(n == 100, n == 100 ? NAN : 2); }},
      {"stalling", [](int n) { return Evidence::of_flag(n % 3 == 2, n % 3 == 2 ? NAN : 2); }},
      {"nonfinite_loss", [](int n) { return Evidence::of_flag(n > 50, n > 50 ? NAN : 2); }},
      {"stuck_at_floor", [](int n) { return Evidence::of_flag(n > 50, 2); }}};
  for (const auto& [answer, evidence_at] : runs) {
    const Live live = run_live(300, evidence_at);
    const Explanation found = explained(live.log);
    EXPECT_EQ(to_string(found.verdict), answer) << live.log;
    EXPECT_EQ(found.skipped_steps, live.skips) << answer;
    EXPECT_EQ(found.run.scale, live.scale) << answer;
    EXPECT_EQ(found.would_stop.value_or(Position{}).step, live.failed_at) << answer;
  }
}

TEST(ExplainOurs, CountsTheSkipsThatOurWarningsSumUp) {
  const auto bad_if = [](bool bad) { return Evidence::of_flag(bad, bad ? NAN : 2); };
  const Live failed = run_live(300, [&](int n) { return bad_if(n > 50); }, Severity::warning);
  EXPECT_EQ(gist(failed.log), fmt::format("nonfinite_loss {} {}", failed.skips, failed.scale));
  const std::string raised = failed.log.substr(failed.log.rfind("\nstep "));
  EXPECT_EQ(explained(failed.log + "TrainingFailed: " + raised.substr(1)).skipped_steps,
            failed.skips);
  EXPECT_THAT(findings(failed.log), testing::Not(HasSubstr("recovered")));
  const Live stalling = run_live(301, [&](int n) { return bad_if(n % 3 == 0); }, Severity::warning);
  EXPECT_EQ(verdict(stalling.log), "stalling");
  EXPECT_EQ(explained(stalling.log).skipped_steps, 100U);
  // The script goes on printing finite losses, while every step is skipped.
  const std::string third =
      "step 33: skipped: the gradients are not finite. The run stops after 32 such skips in a row, "
      "and this is number 3.\n";
  EXPECT_EQ(verdict(training + third + lines("step {n} loss {loss}", 33, 38)), "inconclusive");
  EXPECT_EQ(verdict(training + third + lines("step {n} loss {loss}", 33, 99)), "healthy");
}

TEST(ExplainOurs, OurMessagesNameTheCauseBeforeTheScalerGivesUp) {
  const int steps = 49 + static_cast<int>(Config{}.patience);
  const Live live =
      run_live(steps, [](int n) { return Evidence::of_flag(n > 50, n > 50 ? NAN : 2); });
  EXPECT_EQ(verdict(live.log), "nonfinite_loss");
}

TEST(ExplainOurs, WouldStopIsWhereTheScalerStops) {
  const auto stop = [](const std::string& text) {
    return explained(text).would_stop.value_or(Position{}).step;
  };
  const auto live_stop = [](int good_steps, double loss) {
    return run_live(
               300,
               [&](int n) { return Evidence::of_flag(n > good_steps, n > good_steps ? loss : 2); })
        .failed_at;
  };
  EXPECT_EQ(stop(training + lines("step {n} loss nan", 31, 200)), live_stop(30, NAN));
  EXPECT_EQ(stop(lines("step {n} loss nan", 1, 200)), live_stop(0, NAN));
  EXPECT_EQ(stop(lines("step {tens} loss {loss}", 1, 9) + lines("step {tens} loss nan", 10, 30)),
            live_stop(99, NAN));
  EXPECT_EQ(
      stop(training + lines("step {n} loss nan", 31, 29 + static_cast<int>(Config{}.patience))),
      std::nullopt);
  // The scaler applies a step whose gradients are finite, whatever its loss.
  EXPECT_EQ(stop(training + lines("step {n} loss nan grad_norm 1.{n}1", 31, 200)), std::nullopt);
  // A record shows what the scaler did, whatever its patience was.
  const std::string failing =
      skipping_one_in(99, 1, 20) + for_steps(21, 90, [](int n) { return record(n, true, NAN); });
  EXPECT_EQ(stop(failing), std::nullopt);
  EXPECT_EQ(
      stop(failing +
           R"j({"scalekeeper": 1, "failed": "training failed (nonfinite_loss)", "at_step": 91})j"),
      91U);
}

TEST(ExplainOurs, OptimizersInOneRecordAreJudgedApart) {
  const auto two = [](const std::function<std::string(int)>& second) {
    return for_steps(1, 200, [&](int n) {
      return record(n, n == 50, 0.5 + (1.0 / n), R"(, "optimizer": 0)") + second(n);
    });
  };
  const char* one = R"(, "optimizer": 1)";
  EXPECT_EQ(
      gist(two([&](int n) { return n < 99 ? "" : record(n, n == 120, 15 + (1.0 / n), one); })),
      "healthy 2 1024");
  const Explanation found =
      explained(two([&](int n) { return record(n, n % 5 == 0, 9 + (1.0 / n), one); }));
  EXPECT_EQ(found.verdict, Verdict::stalling);
  EXPECT_THAT(found.summary, testing::StartsWith("Optimizer 1: "));
  EXPECT_EQ(found.skipped_steps, 40U);
}

TEST(ExplainOurs, OriginsAndRescuesAreReported) {
  const std::string log =
      skipping_one_in(99, 1, 30) + record(31, true, NAN) +
      R"({"scalekeeper": 1, "origin": {"module": "block.3", "magnitude": 1e5, "message": "It overflows in \"block.3\".\u001b"}, "at_step": 31})"
      "\n"
      R"({"scalekeeper": 1, "rescue": ["block.3", "head"], "at_step": 31})"
      "\n" +
      skipping_one_in(99, 32, 35);
  EXPECT_EQ(gist(log), "healthy 1 1024");
  EXPECT_THAT(
      findings(log),
      AllOf(HasSubstr(
                R"(origin: The origin of the fault at step 31: It overflows in "block.3".\x1b)"),
            HasSubstr(R"(rescue: At step 31 the scaler moved "block.3", "head" to fp32.)")));
}

TEST(ExplainOurs, OriginsAndRescuesInOurMessagesAreReportedToo) {
  const std::string origin = R"(step 30: The forward pass overflowed in "block.3".)";
  EXPECT_THAT(findings(training + "WARNING:scalekeeper:" + origin),
              HasSubstr("origin: At " + origin));
  const std::string rescued = training + origin + R"( Training goes on, with "block.3" in fp32.)";
  EXPECT_EQ(gist(rescued), "healthy 0 NA");
  EXPECT_THAT(findings(rescued), HasSubstr("rescue: At " + origin));
}

}  // namespace
}  // namespace scalekeeper::analysis
