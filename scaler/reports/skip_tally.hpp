// Counts one optimizer's skips: whether it keeps losing batches, and which skips are news.
#pragma once

#include <cstdint>

#include "scalekeeper/report.hpp"
#include "scaler/core.hpp"

namespace scalekeeper {

struct SkipTally {
  // Any of these makes a run `stalling`. A run of skips in a row counts once.
  static constexpr int dense_runs_to_warn = 6;  // Within 64 checks. Healthy runs skip under 2%.
  static constexpr std::int32_t incurable_runs_to_warn = 8;     // However far apart.
  static constexpr std::int32_t excess_overflows_to_warn = 16;  // Beyond what growth explains.

  std::uint64_t history = 0;  // A bit for each check after warmup, the latest lowest.
  std::int32_t checks_since_skip = 0;
  std::int32_t usual_gap = 0;  // Between runs of skips.
  std::int32_t incurable_runs = 0;
  std::int32_t excess_overflows = 0;
  std::int32_t checks_since_forgiving = 0;  // One of those overflows.
  bool stalling = false;
  Repeats repeats;
  std::uint32_t topics_told = 0;  // A bit for each kind of news among `repeats`.

  void observe(const Record& check, const Policy& policy);

  // Fills in the report's `repeats` and `is_repetition`.
  void count_repeats(Report& skip);

  // The 10th, the 100th and so on.
  static bool sums_up(std::uint64_t count);

  bool operator==(const SkipTally&) const = default;

 private:
  void observe_skip(const Record& check);
  void observe_applied(const Policy& policy);
};

}  // namespace scalekeeper
