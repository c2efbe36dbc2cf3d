// Any sequence of events under any config keeps every rule.
#include <algorithm>

#include "fuzz/rules.hpp"

void scalekeeper::fuzz::test_one(Bytes input) {
  properties::Choose choose = properties::Choose::from_bytes(input);
  properties::Scenario scenario = generate_scenario(choose);
  // Long stretches would leave a fuzzer few runs a second, so they share a budget.
  int budget = 330;
  for (properties::Stretch& stretch : scenario.script) {
    stretch.times = std::min(stretch.times, std::max(budget, 3));
    budget -= stretch.times * static_cast<int>(stretch.batches.size() * scenario.ranks);
  }
  require_rules(scenario);
}
