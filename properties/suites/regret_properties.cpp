// The rule `no_regret`, over generated workloads.
#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <string>

#include "properties/regret/first_policy.hpp"
#include "properties/regret/regret.hpp"
#include "properties/suites/rapid.hpp"

namespace scalekeeper::properties {

// NOLINTNEXTLINE(readability-identifier-naming, misc-use-internal-linkage): RapidCheck looks it up
void showValue(const Workload& workload, std::ostream& out) { out << to_source(workload); }

namespace {

RC_GTEST_PROP(NoRegret, HoldsOnAnyWorkload, ()) {
  const Workload workload =
      *arbitrary(generate_workload, [](const Workload& each) { return simpler(each); });
  RC_ASSERT(regret_of(workload) == std::string());
}

// The kind of regret that the first policy has on a workload, such as "lost".
std::string first_policy_regret(const Workload& workload) {
  const std::vector<Load> loads = loads_of(workload);
  const std::string regret = regret_of(run(loads, FirstPolicy()), loads);
  return regret.substr(0, regret.find(':'));
}

// Shrinks a workload until only the features that cause its regret are left, and names them.
std::string diagnosis(Workload workload) {
  const std::string regret = first_policy_regret(workload);
  for (bool shrunk = !regret.empty(); shrunk;) {
    const std::vector<Workload> candidates = simpler(workload);
    const auto found = std::ranges::find(candidates, regret, first_policy_regret);
    shrunk = found != candidates.end();
    if (shrunk) workload = *found;
  }
  std::set<std::string> features;
  for (const Phase& phase : workload.phases) {
    if (phase.zeros.period > 0) features.insert(", zeros");
    if (phase.other_task.period > 0) features.insert(", another task");
    if (phase.fp32_level) features.insert(", fp32");
    if (phase.incurable.period > 0) features.insert(", incurable");
  }
  return std::accumulate(features.begin(), features.end(), regret);
}

TEST(NoRegret, TheSearchFindsTheFaultsOfTheFirstPolicy) {
  std::set<std::string> missing{"false failure, zeros", "lost, another task", "flushed, fp32"};
  for (int seed = 0; seed < 2000 && !missing.empty(); ++seed) {
    Choose choose = Choose::from_seed(seed);
    missing.erase(diagnosis(generate_workload(choose)));
  }
  EXPECT_THAT(missing, testing::IsEmpty());
}

// What the search found in earlier versions of the estimator.
TEST(NoRegret, HoldsOnPastFindings) {
  const std::vector<Workload> findings{
      // A lone fp32 gradient looked like a gradient near fp16's limit.
      {{{.steps = 2745, .level = -13, .fp32_level = -4},
        {.steps = 5319, .level = -38, .fp32_level = -4}},
       63},
      // A rare task was taken to be incurable.
      {{{.steps = 6, .level = -36},
        {.steps = 3671, .level = 0, .unseen = 19, .zeros = {2, 1, true}}},
       32},
      // Each test for incurable batches lasted twice as long as the one before.
      {{{.steps = 1549},
        {.steps = 3128, .level = 2},
        {.steps = 432, .level = -37},
        {.steps = 1143, .level = -11, .unseen = 22, .zeros = {2, 1, false}}},
       159},
      // Probes above the baseline were earned back too fast.
      {{{.steps = 18799, .level = -22, .unseen = 9, .fp32_level = 20}}, 2},
  };
  for (const Workload& workload : findings)
    EXPECT_EQ(regret_of(workload), "") << to_source(workload);
}

}  // namespace
}  // namespace scalekeeper::properties
