// Reflows a JSON document, such as trainer_state.json, so that each object of a list is one line.
// It is not parsed, because such files hold NaN, are cut short, and can be larger than memory.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "analysis/line_reader.hpp"

namespace scalekeeper::analysis {

class JsonLines {
 public:
  explicit JsonLines(std::istream& in) : reader_(in, /*break_after=*/'}') {}

  // As LineReader's. Lines outside a document, JSON Lines among them, pass as they are.
  std::optional<std::string_view> next() {
    if (is_reflowing_) return reflow();
    const std::optional<std::string_view> line = reader_.next();
    line_number_ = reader_.line_number();
    if (!line || line->empty() || ((*line)[0] != '{' && (*line)[0] != '[' && has_begun_) ||
        !opens_document(*line))
      return line;
    return reflow();
  }

  // Where the latest line began.
  [[nodiscard]] std::uint64_t line_number() const { return line_number_; }
  [[nodiscard]] std::uint64_t bytes_read() const { return reader_.bytes_read(); }

 private:
  bool opens_document(std::string_view line);
  std::optional<std::string_view> reflow();
  bool take_until_break();

  LineReader reader_;
  std::uint64_t line_number_ = 0;
  bool has_begun_ = false;
  bool is_reflowing_ = false;
  bool has_ended_ = false;
  std::string_view unread_;  // Of the reader's latest line.
  std::string line_;
  std::string open_;  // The brackets that are open.
  bool in_string_ = false;
};

}  // namespace scalekeeper::analysis
