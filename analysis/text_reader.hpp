#pragma once

#include <cstddef>
#include <cstdint>
#include <istream>
#include <optional>
#include <string>

namespace scalekeeper::analysis {

// Reads a text in blocks. It is UTF-8 with any stray bytes, or UTF-16 with a byte order mark.
class TextReader {
 public:
  // A block and all that is made from it stay in a core's own cache.
  static constexpr std::size_t block_bytes = std::size_t{1} << 16;

  explicit TextReader(std::istream& in) : in_(in) {}

  // Returns false at the end. Throws InputError for a binary file.
  bool append_to(std::string& text);

  [[nodiscard]] std::uint64_t bytes_read() const { return bytes_read_; }

 private:
  void inspect_start(std::string& text);

  std::istream& in_;
  std::optional<std::size_t> utf16_low_byte_;
  std::uint64_t bytes_read_ = 0;
};

// Memory is bounded because lines are.
inline constexpr std::size_t line_limit = std::size_t{1} << 20;
[[noreturn]] void refuse_long_line(std::uint64_t number);

}  // namespace scalekeeper::analysis
