// Works out what a line says from its outline: the line with each run of digits as one 0.
// A log has few outlines, however long it is, so this need not be fast.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "analysis/log/event.hpp"
#include "analysis/log/table.hpp"

namespace scalekeeper::analysis {

// Where a field's value comes from.
struct Slot {
  Field field;
  std::optional<std::uint32_t> at;  // The number's place in the outline.
  double constant = 0;              // Without a place.
  bool has_comma = false;           // Between its digits.
  bool is_exponential = false;      // The field is the number's logarithm.
  bool is_a_part = false;           // It is added to what the slots before it gave.
};

// How to make one event.
struct Clause {
  Meaning meaning = Meaning::figures;
  Cause cause = Cause::none;
  std::vector<Slot> slots{};
  std::uint64_t shape = 0;
  std::size_t begin = 0;                   // In the outline, as is the next.
  std::optional<std::uint32_t> time_at{};  // The time of day of a skip.
};

// A line of prose can look like a header, so a header takes over only with its first row.
struct Tables {
  std::optional<Table> current;
  std::optional<Table> announced;

  bool operator==(const Tables&) const = default;
};

struct Layout {
  std::vector<Clause> clauses;
  bool is_worth_reading = false;  // It has some word that we know.
  char separator = 0;             // Between the cells, if the line is a row of a table.
  std::size_t label_size = 0;
  std::optional<Tables> new_tables;  // If the line changes them.
};

// Leaves only how good the key is.
constexpr std::uint64_t shape_without_key(std::uint64_t shape) { return shape >> 56 << 56; }

// The line breaks in an indented JSON object count as blanks.
Layout layout_of(std::string_view outline, const Tables& tables);

// A launcher's label, such as "3:", "[rank3]:", "node07:" or "[1,3]<stdout>:", with its colon.
std::string_view label_of(std::string_view line);

}  // namespace scalekeeper::analysis
