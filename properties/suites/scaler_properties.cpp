// Stateful properties of the public API: every rule, over generated scenarios.
#include <algorithm>
#include <map>
#include <set>
#include <string>

#include "properties/suites/rapid.hpp"
#include "scalekeeper/properties/play.hpp"
#include "scalekeeper/properties/rules.hpp"

namespace scalekeeper::properties {
namespace {

class EveryRule : public testing::TestWithParam<std::size_t> {};

TEST_P(EveryRule, HoldsInAnyScenario) {
  const Rule& rule = rules()[GetParam()];
  std::uint64_t cases = 0;
  EXPECT_TRUE(rc::check(std::string(rule.name), [&] {
    const Verdict verdict = rule.judge(play(*scenarios()));
    cases += verdict.cases;
    if (verdict.violation)
      RC_FAIL("step " + std::to_string(verdict.violation->step) + ": " + verdict.violation->what);
  }));
  EXPECT_GT(cases, 20U) << "the scenarios hardly put this rule to the test";
}

INSTANTIATE_TEST_SUITE_P(Properties, EveryRule, testing::Range<std::size_t>(0, rules().size()),
                         [](const auto& each) { return std::string(rules()[each.param].name); });

TEST(Generators, ReachEveryStateCauseReasonMoveAndWarning) {
  std::map<std::string, std::set<int>> seen;
  Choose choose = Choose::from_seed(1);
  for (int i = 0; i < 600; ++i) {
    for (const Step& step : play(generate_scenario(choose)).history.steps) {
      seen["state"].insert(static_cast<int>(step.state_after.value_or(State::warmup)));
      seen["aside"].insert(static_cast<int>(step.aside));
      for (const Report& report : step.reports.value_or(std::vector<Report>{})) {
        seen["cause"].insert(static_cast<int>(report.cause));
        seen["reason"].insert(static_cast<int>(report.reason));
        seen["move"].insert(static_cast<int>(report.move));
        if (report.kind == Report::Kind::warning)
          seen["warning"].insert(static_cast<int>(report.warning));
      }
    }
  }
  const auto all_up_to = [](auto last) { return static_cast<std::size_t>(last) + 1; };
  EXPECT_EQ(seen["state"].size(), all_up_to(State::failed));
  EXPECT_EQ(seen["aside"].size(), all_up_to(Aside::repair));
  EXPECT_EQ(seen["cause"].size(), all_up_to(Cause::reduction_overflow));
  EXPECT_EQ(seen["reason"].size(), all_up_to(Reason::reduction_overflow));
  EXPECT_EQ(seen["move"].size(), all_up_to(ScaleMove::raised));
  EXPECT_EQ(seen["warning"].size(), all_up_to(Warning::clipped_while_scaled));
}

// The false claim that a run never fails stands in for a broken rule.
TEST(Shrinking, EndsInAShortScenarioThatCanBePasted) {
  const auto result = rc::detail::checkTestable([] {
    const Trial trial = play(*scenarios());
    for (const Step& step : trial.history.steps) RC_ASSERT(step.state_after != State::failed);
  });
  rc::detail::FailureResult failure;
  ASSERT_TRUE(result.match(failure));
  const std::string source = failure.counterExample.front().second;
  EXPECT_TRUE(source.starts_with("Scenario{.config = {")) << source;
  EXPECT_LE(std::ranges::count(source, '\n'), 3) << source;
}

TEST(Pasted, VanishedGradientsDoNotRaiseTheScaleBesideAnOverflow) {
  EXPECT_EQ(first_violation(play(Scenario{
                .config = {.init_scale = 0x1p-14},
                .script = {{.batches = {Batch{.gradient = Gradient::nan, .optimizer = 1}}},
                           {.batches = {Batch{.loss = LossStatus::inf, .gradient = Gradient::nan},
                                        Batch{.optimizer = 1}}}}})),
            "");
}

// The ranks' losses differ here, and only their being local keeps the scales together.
TEST(Pasted, RanksThatDoNotCommunicateFailTogetherAndEachNamesItsOwnCause) {
  const Trial trial = play(
      Scenario{.script = {{.times = 30},
                          {.times = 60,
                           .batches = {Batch{.loss = LossStatus::nan, .gradient = Gradient::nan}}}},
               .ranks = 2,
               .layout = Layout::replicas,
               .communicate = false});
  EXPECT_EQ(first_violation(trial), "");
  EXPECT_EQ(trial.history.steps.back().checks[0].cause, Cause::nonfinite_loss);
  EXPECT_EQ(trial.other_ranks[0].steps.back().checks[0].cause, Cause::stuck_at_floor);
}

TEST(Pasted, RepairsRunOutAndThenTheRunFails) {
  const Stretch bad{.times = 2,
                    .batches = {Batch{.loss = LossStatus::nan, .gradient = Gradient::nan}},
                    .aside = Aside::repair};
  const Trial trial = play(Scenario{.script = std::vector(300, bad)});
  EXPECT_EQ(first_violation(trial), "");
  EXPECT_EQ(std::ranges::count(trial.history.steps, true, &Step::repaired), 256);
  EXPECT_EQ(trial.history.steps.back().state_after, State::failed);
}

// A failure is printed in this form.
TEST(Pasted, ScenarioPrintsAsItIsWritten) {
  // clang-format off
  const Scenario scenario = Scenario{.config = {.patience = 2}, .script = {
    {.times = 2, .batches = {Batch{.gradient = Gradient::nan}}, .aside = Aside::checkpoint},}};
  // clang-format on
  EXPECT_EQ(to_source(scenario), R"(Scenario{.config = {.patience = 2}, .script = {
    {.times = 2, .batches = {Batch{.gradient = Gradient::nan}}, .aside = Aside::checkpoint},}})");
  EXPECT_EQ(first_violation(play(scenario)), "");
}

}  // namespace
}  // namespace scalekeeper::properties
