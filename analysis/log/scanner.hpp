// Turns the lines of a log into events.
//
// Most lines differ from an earlier one only in their digits. So each line is reduced to its
// outline, the outline's layout is worked out once, and after that only the numbers are read.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "analysis/log/event.hpp"
#include "analysis/log/layout.hpp"
#include "analysis/log/outline.hpp"

namespace scalekeeper::analysis {

// Whether the text is free of colour codes and of spaces other than the ordinary one.
bool is_plain(std::string_view text);
// Removes the first and replaces the second. Returns the line's new size.
std::size_t make_plain(std::span<char> line);

class Scanner {
 public:
  // Appends the events of a plain line. Several messages may be glued together in it.
  // An event's text is a view of the line, which must be followed by Outliner's padding.
  void scan(std::string_view line, std::uint64_t number, std::vector<Event>& events);

  // The only thing that one line passes on to the next.
  [[nodiscard]] const Tables& tables() const { return tables_; }
  void set_tables(const Tables& tables);

 private:
  struct Known {
    Known(std::string_view text, const Tables& tables);

    std::string outline;
    Layout layout;
    std::vector<std::uint32_t> runs_before;  // The runs of digits before each place.
    Known* next = nullptr;
  };

  [[nodiscard]] std::size_t place_in_line(std::size_t place) const;
  const Layout& layout_for(std::string_view outline);
  void fill(Event& event, const Clause& clause, std::string_view line) const;
  void forget_layouts();

  Outliner outliner_;
  Tables tables_;
  std::unordered_map<std::string_view, std::unique_ptr<Known>> layouts_;
  Known* latest_ = nullptr;
  std::size_t memory_ = 0;
};

}  // namespace scalekeeper::analysis
