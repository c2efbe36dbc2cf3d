#pragma once

#include <array>
#include <charconv>
#include <cstdint>

namespace scalekeeper::analysis {

constexpr char folded(char c) { return static_cast<char>(c | 0x20); }  // Letters to lower case.
constexpr bool is_letter(char c) { return folded(c) >= 'a' && folded(c) <= 'z'; }
constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }

// Reads what std::from_chars reads, and returns whether there was a number. Plain decimals, which
// are most of a log's, take one division instead. That is exact up to 15 digits; longer ones take
// it too, and may be off in the last place, unless `exactly` is set.
inline bool read_number(const char* at, const char* end, double& value, bool exactly = true) {
  static constexpr std::array<double, 19> tens{1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,
                                               1e7,  1e8,  1e9,  1e10, 1e11, 1e12, 1e13,
                                               1e14, 1e15, 1e16, 1e17, 1e18};
  std::uint64_t digits = 0;
  const char* stop = at;
  const auto take_digits = [&] {
    const char* first = stop;
    for (; stop < end && is_digit(*stop); ++stop) digits = (10 * digits) + (*stop - '0');
    return stop - first;
  };
  const auto whole = take_digits();
  std::ptrdiff_t decimals = 0;
  if (whole > 0 && stop < end && *stop == '.') {
    ++stop;
    decimals = take_digits();
  }
  if (whole > 0 && whole + decimals <= (exactly ? 15 : 18) &&
      (stop == end || folded(*stop) != 'e')) {
    value = static_cast<double>(static_cast<std::int64_t>(digits));
    if (decimals > 0) value /= tens[decimals];
    return true;
  }
  return std::from_chars(at, end, value).ec == std::errc();
}

}  // namespace scalekeeper::analysis
