// Columns under a header: CSV, tab-separated text, a table with bars, or columns aligned by blanks.
// Lines here are outlines: each run of digits is one 0.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "analysis/log/pairs.hpp"

namespace scalekeeper::analysis {

class Table {
 public:
  // A header has no numbers, and names a training loss or a gradient norm.
  static std::optional<Table> from_header(std::string_view outline);

  // The cells of a row in lower case, each with its column's name. Nothing if it is not a row.
  [[nodiscard]] std::optional<std::vector<Pair>> read_row(std::string_view lower) const;

  [[nodiscard]] char separator() const { return shared_->separator; }

  bool operator==(const Table& other) const {
    return shared_ == other.shared_ || shared_->header == other.shared_->header;
  }

 private:
  struct Columns {
    std::string header;
    char separator;
    std::vector<Pair> all;
  };

  // A table can have thousands of columns, and is often copied.
  std::shared_ptr<const Columns> shared_;
};

}  // namespace scalekeeper::analysis
