// SCALEKEEPER_FUZZ_TARGET(MyScaler) defines a libFuzzer target that aborts when a rule is broken.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "scalekeeper/properties/audit.hpp"
#include "scalekeeper/properties/rules.hpp"

namespace scalekeeper::properties {

inline int fuzz_one(Subject& subject, std::span<const std::uint8_t> bytes) {
  Choose choose = Choose::from_bytes(bytes);
  const Scenario scenario = generate_black_box_scenario(choose);
  const std::string violation = first_violation(play(subject, scenario));
  if (violation.empty()) return 0;
  std::fprintf(stderr, "%s%s\n", to_story(scenario).c_str(), violation.c_str());
  std::abort();
}

}  // namespace scalekeeper::properties

#define SCALEKEEPER_FUZZ_TARGET(Scaler)                                               \
  extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) { \
    scalekeeper::properties::SubjectOf<Scaler> subject;                               \
    return scalekeeper::properties::fuzz_one(subject, {data, size});                  \
  }                                                                                   \
  static_assert(true)
