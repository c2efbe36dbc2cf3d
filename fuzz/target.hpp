// What the fuzz targets share. A target asserts rules, not only survival.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <span>
#include <string>
#include <string_view>

namespace scalekeeper::fuzz {

using Bytes = std::span<const std::uint8_t>;

// Each target defines this.
void test_one(Bytes input);

inline std::string text_of(Bytes input) { return {input.begin(), input.end()}; }

inline void require(bool holds, std::string_view otherwise) {
  if (holds) return;
  std::fprintf(stderr, "violated: %s\n", std::string(otherwise).c_str());
  std::abort();
}

// What we print for users is one line, with no control character of theirs in it.
inline void require_plain(std::string_view message) {
  for (const unsigned char c : message) require(c >= 32 && c != 127, message);
}

}  // namespace scalekeeper::fuzz
