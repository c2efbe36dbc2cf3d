// What a log has shown of its run so far.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "analysis/log/position.hpp"
#include "analysis/log/samples.hpp"
#include "analysis/log/tally.hpp"
#include "scalekeeper/config.hpp"
#include "scalekeeper/report.hpp"

namespace scalekeeper::analysis {

inline constexpr auto patience = static_cast<std::uint64_t>(Config{}.patience);

// Things of one kind, from the first to the last.
struct Span {
  std::uint64_t count = 0;
  Position first;
  Position last;

  void add(const Position& at, std::uint64_t more = 1) {
    if (count == 0) first = at;
    last = at;
    count += more;
  }
};

// Skips with no sign of an applied step between them.
struct Burst {
  Span skips;
  Span incurable;  // Those at the floor, or without a dynamic scale.
  std::optional<double> scale_before;
  std::optional<double> scale_after;
};

struct Rise {
  Divergence figures;
  Position start;
  std::optional<Position> end;
};

struct Abort {
  Cause cause;
  Position at;
};

struct Run {
  Tally tally;
  std::optional<double> scale;
  std::optional<bool> dynamic;
  std::optional<double> floor;
  bool own = false;      // The scaler is ours.
  bool trained = false;  // Some step was surely applied.

  Span finite_losses;
  double first_loss = 0;
  double last_loss = 0;
  std::uint64_t equal_losses = 0;  // At the end.
  Span bad_losses;
  bool zero_meant_nan = false;

  // How the log ends. The first three are empty if it has moved on since.
  Span final_bad_losses;
  Burst final_burst;
  std::optional<Abort> abort;
  bool rising = false;  // The last few samples are far above their level.
  Window last_window;
  std::optional<Position> would_stop;  // Where the live machine, fed the same skips, failed.

  // Earlier trouble.
  Burst first_burst;  // Before any step was applied.
  Burst longest_burst;
  std::optional<Abort> earlier_abort;
  std::vector<Rise> rises;  // The first few, and the last.
  Span restarts;
  std::optional<std::uint64_t> losses_at_last_trouble;  // Where a run that ended badly ended.

  Samples scales;
  Samples losses;
  Samples norms;
  Samples skips;
  Samples nans;
};

}  // namespace scalekeeper::analysis
