#pragma once

#include "fuzz/target.hpp"
#include "scalekeeper/properties/play.hpp"
#include "scalekeeper/properties/rules.hpp"

namespace scalekeeper::fuzz {

inline void require_rules(const properties::Scenario& scenario) {
  const std::string violation = first_violation(play(scenario));
  if (!violation.empty()) require(false, violation + "\n" + to_source(scenario));
}

// A config that was accepted gives a scaler that keeps every rule.
inline void require_usable(const Config& config) {
  using properties::Gradient;
  for (const std::string& notice : validate(config)) require_plain(notice);
  require_rules(
      {.config = config,
       .script = {{.times = 3, .batches = {{.level = 12}}},
                  {.times = 5},
                  {.times = 2, .batches = {{.loss = LossStatus::nan, .gradient = Gradient::nan}}},
                  {.times = 12, .batches = {{.gradient = Gradient::inf}}},
                  {.times = 2}}});
}

}  // namespace scalekeeper::fuzz
