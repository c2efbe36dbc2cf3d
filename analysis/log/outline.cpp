#include "analysis/log/outline.hpp"

#include <bit>
#include <cstring>

#include "analysis/log/number.hpp"

namespace scalekeeper::analysis {
namespace {

// A bit for each digit among 64 characters.
std::uint64_t digits_in(const char* text) {
  std::uint64_t bits = 0;
  for (std::size_t at = 0; at < 64; at += 8) {
    // The product gathers the eight top bits in its highest byte.
    bits |= ((non_digits_in(word_at(text + at)) * 0x0002040810204081) >> 56) << at;
  }
  return ~bits;
}

// A dash after one of these is a sign, and does not join two names or the parts of a date.
bool may_precede_a_sign(char c) {
  return c == ' ' || c == ':' || c == '=' || c == ',' || c == '[' || c == '(' || c == '"' ||
         c == '\'' || c == '\t' || c == ';' || c == '|';
}

}  // namespace

std::size_t Outliner::find_edges(std::string_view text) {
  std::uint32_t* next = edges_.data();
  std::uint64_t in_run = 0;
  // One place past the end is looked at too, so that every run ends.
  for (std::uint32_t block = 0; block <= text.size(); block += 64) {
    const std::uint64_t digits = digits_in(text.data() + block);
    for (std::uint64_t edges = digits ^ ((digits << 1) | in_run); edges != 0; edges &= edges - 1)
      *next++ = block + std::countr_zero(edges);
    in_run = digits >> 63;
  }
  return next - edges_.data();
}

std::string_view Outliner::outline_of(std::string_view text) {
  if (outline_.size() < text.size() + padding) {
    outline_.resize(text.size() + padding);
    origins_.resize(outline_.size());
    edges_.resize(outline_.size());
  }
  const std::uint32_t* const edges = edges_.data();
  const std::size_t edge_count = find_edges(text);
  const char* const from = text.data();
  char* const outline = outline_.data();
  std::uint32_t* const origins = origins_.data();
  std::size_t size = 0;
  std::size_t copied = 0;  // The text up to here is dealt with.
  const auto add_zero_at = [&](std::size_t at) {
    constexpr std::size_t piece = 32;
    std::memcpy(outline + size, from + copied, piece);
    for (std::size_t done = piece; copied + done < at; done += piece)
      std::memcpy(outline + size + done, from + copied + done, piece);
    size += at - copied;
    origins[size] = static_cast<std::uint32_t>(at);
    outline[size++] = '0';
  };
  for (std::size_t edge = 0; edge < edge_count; edge += 2) {
    const std::size_t at = edges[edge];
    if (at < 2 || (from[at - 1] != '-' && from[at - 1] != '+')) {
      add_zero_at(at);
    } else if (at != copied + 2 || copied == 0 || folded(from[at - 2]) != 'e') {
      add_zero_at(may_precede_a_sign(from[at - 2]) ? at - 1 : at);
    }
    copied = edges[edge + 1];
  }
  add_zero_at(text.size());
  return {outline, size - 1};
}

}  // namespace scalekeeper::analysis
