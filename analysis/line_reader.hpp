#pragma once

#include <cstddef>
#include <cstdint>
#include <istream>
#include <optional>
#include <string_view>
#include <vector>

namespace scalekeeper::analysis {

// Streams the lines of a text in constant memory. LF, CRLF and a lone CR each end a line.
// The text is UTF-8 with any stray bytes, or UTF-16 with a byte order mark.
class LineReader {
 public:
  static constexpr std::size_t line_limit = std::size_t{1} << 20;

  // A line over the limit comes in pieces, if each can end in the character `break_after`.
  explicit LineReader(std::istream& in, std::optional<char> break_after = std::nullopt);

  // Valid until the next call. Throws InputError for a line over the limit, or a binary file.
  std::optional<std::string_view> next();

  // Of the latest line, as an editor counts: a progress bar's redraws share one line.
  [[nodiscard]] std::uint64_t line_number() const { return line_number_; }
  [[nodiscard]] std::uint64_t bytes_read() const { return bytes_read_; }

 private:
  std::string_view take_piece();
  bool refill();
  void inspect_start();
  [[nodiscard]] std::size_t find(char wanted, std::size_t from) const;

  std::istream& in_;
  std::optional<char> break_after_;
  std::vector<char> buffer_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  std::size_t next_lf_ = 0;  // The first of each at or after `begin_`, or `end_`.
  std::size_t next_cr_ = 0;
  std::optional<std::size_t> utf16_low_byte_;
  bool has_lf_ = false;  // In a text without any, CR counts the lines.
  bool after_cr_ = false;
  bool on_new_line_ = true;
  std::uint64_t line_number_ = 0;
  std::uint64_t bytes_read_ = 0;
};

}  // namespace scalekeeper::analysis
