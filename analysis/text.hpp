#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <cstddef>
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

// Up to the first LF or CR, or else all of the text.
inline std::size_t line_size(std::string_view text) {
  // A text may have only one of the two, so neither is looked for far ahead.
  constexpr std::size_t stretch = 512;
  for (std::size_t from = 0; from < text.size(); from += stretch) {
    const std::string_view near = text.substr(from, stretch);
    const std::size_t lf = near.find('\n');
    const std::size_t end = std::min(lf, near.substr(0, lf).find('\r'));
    if (end != std::string_view::npos) return from + end;
  }
  return text.size();
}

}  // namespace scalekeeper::analysis
