#pragma once

#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace scalekeeper::analysis {

constexpr char folded(char c) { return static_cast<char>(c | 0x20); }  // Letters to lower case.
constexpr bool is_letter(char c) { return folded(c) >= 'a' && folded(c) <= 'z'; }
constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }

inline constexpr std::uint64_t each_byte = 0x0101010101010101;

// Eight characters, with the first in the lowest byte.
inline std::uint64_t word_at(const char* text) {
  static_assert(std::endian::native == std::endian::little);
  std::uint64_t word = 0;
  std::memcpy(&word, text, sizeof word);
  return word;
}

// The top bit of each byte that is no digit.
constexpr std::uint64_t non_digits_in(std::uint64_t word) {
  // Digits become 0 to 9, and adding 118 sets the top bit of any other byte.
  word ^= each_byte * '0';
  return (((word & (each_byte * 127)) + (each_byte * 118)) | word) & (each_byte * 128);
}

// The value of eight digits. Neighbours are joined into numbers of two digits, four, and eight.
constexpr std::uint64_t value_of_digits(std::uint64_t word) {
  word &= each_byte * 15;
  word = ((word * 10) + (word >> 8)) & 0x00ff00ff00ff00ff;
  word = ((word * 100) + (word >> 16)) & 0x0000ffff0000ffff;
  return ((word * 10'000) + (word >> 32)) & 0xffffffff;
}

// Appends the digits at `at` to `number`, which may wrap around. Returns where they end.
[[gnu::always_inline]] inline const char* take_digits(const char* at, std::uint64_t& number) {
  static constexpr std::array<std::uint32_t, 8> tens{1,      10,      100,       1000,
                                                     10'000, 100'000, 1'000'000, 10'000'000};
  for (; non_digits_in(word_at(at)) == 0; at += 8)
    number = (number * 100'000'000) + value_of_digits(word_at(at));
  const int count = std::countr_zero(non_digits_in(word_at(at))) / 8;
  number = (number * tens[count]) + value_of_digits(word_at(at) << 8 << (56 - (8 * count)));
  return at + count;
}

// Infinite if it is past the range of a double.
inline double read_any_number(const char* at, const char* end) {
  double value = INFINITY;
  std::from_chars(at, end, value);
  return value;
}

// The same, where eight more bytes are readable after the number. Nearly all of a log's numbers
// take one division instead. That is exact up to 15 digits; longer ones take it too, and may be off
// in the last place, unless `exactly` is set.
inline double read_number(const char* at, const char* end, bool exactly) {
  static constexpr std::array<double, 23> tens{1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,
                                               1e8,  1e9,  1e10, 1e11, 1e12, 1e13, 1e14, 1e15,
                                               1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
  const char* const first = at + (*at == '-' ? 1 : 0);
  std::uint64_t digits = 0;
  const bool has_one_digit = is_digit(*first) && !is_digit(first[1]);
  if (has_one_digit) digits = *first - '0';
  const char* stop = has_one_digit ? first + 1 : take_digits(first, digits);
  std::ptrdiff_t count = stop - first;
  std::int64_t decimals = 0;
  if (count > 0 && *stop == '.') {
    if (digits == 0) count = 0;
    const char* const fraction = stop + 1;
    stop = take_digits(fraction, digits);
    count += decimals = stop - fraction;
  }
  if (folded(*stop) == 'e' && (stop[1] == '-' || stop[1] == '+')) {
    std::uint64_t exponent = 0;
    if (take_digits(stop + 2, exponent) > stop + 5) count = 0;
    decimals += (stop[1] == '-' ? 1 : -1) * static_cast<std::int64_t>(exponent % 1000);
  } else if (folded(*stop) == 'e') {
    count = 0;
  }
  if (count == 0 || count > (exactly ? 15 : 18) || decimals < 0 || decimals >= std::ssize(tens))
    return read_any_number(at, end);
  auto value = static_cast<double>(static_cast<std::int64_t>(digits));
  if (decimals > 0) value /= tens[decimals];
  return first == at ? value : -value;
}

}  // namespace scalekeeper::analysis
