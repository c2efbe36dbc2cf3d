// Finds the formats of formats.hpp in a line. Each is compiled to code of its own, as a gigabyte
// of log leaves a few nanoseconds for each match.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

#include "analysis/log/formats.hpp"

namespace scalekeeper::analysis {

class Matcher {
 public:
  Matcher();

  struct Match {
    const Format* format;
    std::size_t begin;
    std::size_t end;
  };

  // The first match from `from` on, with its fields in `captures`. No format: there is none.
  Match find(std::string_view line, std::size_t from, Event& captures) const;

 private:
  struct Pattern {
    const Format* format;
    std::uint32_t head;  // The first four characters.
    // Given the text after them, returns the end of the match, or null.
    const char* (*match)(const char* at, const char* end, Event& captures);
  };

  // Most positions are dismissed by one look-up of their next four characters.
  std::array<std::uint8_t, 1 << 14> bucket_of_{};
  std::vector<std::vector<Pattern>> buckets_{{}};
};

}  // namespace scalekeeper::analysis
