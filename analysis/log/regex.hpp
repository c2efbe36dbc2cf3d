// RE2, set up for a log's bytes, which need not be UTF-8.
#pragma once

#include <re2/re2.h>
#include <re2/set.h>

#include <algorithm>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace scalekeeper::analysis {

class Regex : public RE2 {
 public:
  explicit Regex(const std::string& source) : RE2(source, Latin1) {
    if (!ok()) throw std::logic_error(error());
  }

  [[nodiscard]] bool is_in(std::string_view text) const { return PartialMatch(text, *this); }
};

// The patterns of a table's rows, all searched for in one pass.
class RegexSet {
 public:
  RegexSet(const auto& rows, const auto& pattern_of) : set_(options(), RE2::UNANCHORED) {
    for (const auto& row : rows) {
      if (std::string error; set_.Add(std::string(std::invoke(pattern_of, row)), &error) < 0)
        throw std::logic_error(error);
    }
    if (!set_.Compile()) throw std::logic_error("the patterns are too large");
  }

  // In ascending order.
  [[nodiscard]] std::vector<int> rows_in(std::string_view text) const {
    std::vector<int> rows;
    set_.Match(text, &rows);
    std::ranges::sort(rows);
    return rows;
  }

 private:
  static RE2::Options options() { return RE2::Latin1; }

  RE2::Set set_;
};

}  // namespace scalekeeper::analysis
