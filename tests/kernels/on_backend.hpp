// A fixture for tests that run once on each back end of the executable.
#pragma once

#include <gtest/gtest.h>

#include "properties/kernels/kernel_case.hpp"

namespace scalekeeper::properties {

// Each test executable defines this.
std::vector<Backend> backends_under_test();

inline std::ostream& operator<<(std::ostream& out, const Backend& backend) {
  return out << backend.name;
}

inline std::string name_of_backend(const testing::TestParamInfo<Backend>& each) {
  return each.param.name;
}

class OnBackend : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override {
    if (!GetParam().unavailable.empty()) GTEST_SKIP() << GetParam().unavailable;
  }
};

}  // namespace scalekeeper::properties
