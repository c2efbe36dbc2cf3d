#pragma once

#include <cstddef>
#include <cstdint>
#include <istream>
#include <optional>
#include <string>
#include <string_view>

#include "analysis/text_reader.hpp"

namespace scalekeeper::analysis {

// Streams the lines of a text in constant memory. LF, CRLF and a lone CR each end a line.
class LineReader {
 public:
  explicit LineReader(std::istream& in) : reader_(in) {}

  // Valid until the next call. Throws InputError for a line over the limit, or a binary file.
  std::optional<std::string_view> next();

  // Of the latest line.
  [[nodiscard]] std::uint64_t line_number() const { return line_number_; }

 private:
  TextReader reader_;
  std::string text_;
  std::size_t begin_ = 0;
  std::uint64_t line_number_ = 0;
};

}  // namespace scalekeeper::analysis
