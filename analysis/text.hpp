#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <string>
#include <string_view>

namespace scalekeeper::analysis {

// Input that cannot be used. The message says where and why.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A user's text with its control characters and stray bytes escaped, so that it stays text.
inline std::string printable(std::string_view text) {
  const std::string quoted = fmt::format("{:?}", text);
  return quoted.substr(1, quoted.size() - 2);
}

}  // namespace scalekeeper::analysis
