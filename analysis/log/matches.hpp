// Finds the rows of formats.hpp in a line's outline.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "analysis/log/formats.hpp"
#include "analysis/log/layout.hpp"

namespace scalekeeper::analysis {

struct Match {
  const Format* format;
  std::size_t begin;
  std::size_t end;
  std::vector<Slot> slots;
};

// From left to right, with none overlapping another.
std::vector<Match> find_formats(std::string_view lower);

}  // namespace scalekeeper::analysis
