// A text's outline is the text with each run of digits as one 0. A number's minus sign and its
// signed exponent go with the digits, so that `-1.5e-07` and `0.25` are both `0.0`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace scalekeeper::analysis {

class Outliner {
 public:
  // Every byte of a log passes through here, so it works on whole words, also past the text's end.
  // This many bytes after it must be readable, and no digits.
  static constexpr std::size_t padding = 64;

  // Valid until the next call.
  std::string_view outline_of(std::string_view text);

  // Where in the latest text a place in its outline is.
  [[nodiscard]] std::size_t place_in_text(std::size_t place) const {
    if (outline_[place] == '0') return origins_[place];
    const std::size_t zero = std::string_view(outline_.data(), outline_.size()).find('0', place);
    return origins_[zero] - (zero - place);
  }

 private:
  std::size_t find_edges(std::string_view text);

  std::vector<std::uint32_t> edges_;    // Where each run of digits begins and ends.
  std::vector<char> outline_;           // One more 0 follows it, for the end of the text.
  std::vector<std::uint32_t> origins_;  // At the place of each 0, its place in the text.
};

}  // namespace scalekeeper::analysis
