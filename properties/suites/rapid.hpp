// Gives RapidCheck the shared generators and shrinkers.
#pragma once

#include <gtest/gtest.h>
#include <rapidcheck.h>
#include <rapidcheck/gtest.h>

#include <cstdlib>
#include <ostream>

#include "scalekeeper/properties/scenario.hpp"

namespace scalekeeper::properties {

// Seeded and quick, unless RC_PARAMS asks for more: RC_PARAMS="max_success=100000".
inline const bool seeded = setenv("RC_PARAMS", "seed=20270102 max_success=100", /*replace=*/0) == 0;

// NOLINTNEXTLINE(readability-identifier-naming): RapidCheck looks this name up
inline void showValue(const Scenario& scenario, std::ostream& out) { out << to_source(scenario); }

// `make(choose)` generates a value, and `shrink(value)` lists simpler ones.
template <class Make, class Shrink>
auto arbitrary(Make make, Shrink shrink) {
  const auto seeds =
      rc::gen::noShrink(rc::gen::resize(rc::kNominalSize, rc::gen::arbitrary<std::uint64_t>()));
  const auto values = rc::gen::map(seeds, [=](std::uint64_t seed) {
    Choose choose = Choose::from_seed(seed);
    return make(choose);
  });
  return rc::gen::shrink(values,
                         [=](const auto& value) { return rc::seq::fromContainer(shrink(value)); });
}

inline rc::Gen<Scenario> scenarios() {
  return arbitrary(generate_scenario, [](const Scenario& scenario) { return simpler(scenario); });
}

}  // namespace scalekeeper::properties
