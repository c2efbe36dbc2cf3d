// SCALEKEEPER_AUDIT_SUITE(MyScaler) defines a GoogleTest suite with one test for each rule.
#pragma once

#include <gtest/gtest.h>

#include "scalekeeper/properties/audit.hpp"
#include "scalekeeper/properties/rules.hpp"

namespace scalekeeper::properties {

template <AuditableScaler S>
void expect_rule_holds(std::size_t rule) {
  static const std::vector<RuleResult> results = [] {
    SubjectOf<S> subject;
    return audit(subject);
  }();
  if (results[rule].cases == 0) GTEST_SKIP() << "the rule does not apply to this scaler";
  if (results[rule].counterexample) FAIL() << *results[rule].counterexample;
}

}  // namespace scalekeeper::properties

#define SCALEKEEPER_AUDIT_SUITE(Scaler)                                                            \
  class Scaler##Rules : public testing::TestWithParam<std::size_t> {};                             \
  TEST_P(Scaler##Rules, Holds) { scalekeeper::properties::expect_rule_holds<Scaler>(GetParam()); } \
  INSTANTIATE_TEST_SUITE_P(                                                                        \
      Audit, Scaler##Rules,                                                                        \
      testing::Range<std::size_t>(0, scalekeeper::properties::rules().size()),                     \
      [](const auto& each) {                                                                       \
        return std::string(scalekeeper::properties::rules()[each.param].name);                     \
      })
