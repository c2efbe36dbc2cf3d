// Turns the text of a log into events.
//
// Most lines differ from an earlier one only in their digits. So the text is reduced to its
// outline, each line's layout is worked out once, and after that only the numbers are read.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "analysis/log/event.hpp"
#include "analysis/log/layouts.hpp"
#include "analysis/log/outline.hpp"
#include "analysis/log/printed_config.hpp"
#include "analysis/text_reader.hpp"

namespace scalekeeper::analysis {

class Scanner {
 public:
  explicit Scanner(TextReader& reader) : reader_(reader) {}

  // The events of the next block of text. They and their texts are valid until the next call.
  std::span<const Event> scan();
  [[nodiscard]] bool is_done() const { return is_done_; }

  [[nodiscard]] const std::vector<Finding>& findings() const { return config_.findings(); }

 private:
  void take(const Layouts::Found& found, std::size_t at);
  void fill(Event& event, const Clause& clause, std::size_t begin) const;
  [[nodiscard]] std::string_view text_between(std::size_t begin, std::size_t end) const;

  TextReader& reader_;
  std::string text_;
  std::size_t scanned_ = 0;  // The text after this is an entry that the next block completes.
  std::uint64_t line_ = 1;
  std::uint64_t line_under_heading_ = 0;  // That of the latest evaluation.
  bool is_done_ = false;
  Outliner outliner_;
  Layouts layouts_;
  PrintedConfig config_;
  std::vector<Event> events_;
};

}  // namespace scalekeeper::analysis
