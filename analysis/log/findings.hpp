// The evidence in a run, in words.
#pragma once

#include <cstdint>
#include <vector>

#include "analysis/log/run.hpp"

namespace scalekeeper::analysis {

// In 183 healthy public runs, no burst after the start was longer.
inline constexpr std::uint64_t normal_burst = 3;

// Earlier trouble, and how the log ends.
void tell_trouble(const Run& run, std::vector<Finding>& findings);

// For a healthy run.
void tell_why_normal(const Run& run, std::vector<Finding>& findings);

// The loss jumped to what might have been a new start, and then doubled.
bool jumps_and_rises(const Run& run);

}  // namespace scalekeeper::analysis
