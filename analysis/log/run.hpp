// What a log has shown of its run so far.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "analysis/log/evaluations.hpp"
#include "analysis/log/position.hpp"
#include "analysis/log/recent.hpp"
#include "analysis/log/samples.hpp"
#include "analysis/log/tally.hpp"
#include "scalekeeper/report.hpp"

namespace scalekeeper::analysis {

// This many skips in a row that no scale could cure show that a run is dead. The scaler waits for
// more, because it has to decide whether to stop the run.
inline constexpr std::uint64_t enough_skips = 8;

// Our scaler's default floor. One that has no floor is held to it.
extern const double lowest_useful_scale;

struct Finding {
  std::string kind;
  Position at;  // Line 0: it is about the whole log.
  std::string text;
  std::string file{};  // If several were read.
};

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
  std::uint64_t losses_before = 0;
  bool of_norms = false;  // It is known only from norms that are not finite.
  bool ended_a_launch = false;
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

// Where each of our scaler's warnings was last seen, if it still stands.
struct Warnings {
  std::optional<Position> stalling;
  std::optional<Position> diverging;
  std::optional<Position> clipped;
};

struct Plotted {
  Samples scales;
  Samples losses;
  Samples norms;
  Samples skips;
  Samples nans;
};

struct Run {
  Tally tally;
  std::optional<double> scale;
  double highest_scale = 0;
  bool scale_shown_as_zero = false;  // By the latest line, which rounds it.
  std::optional<bool> dynamic;
  std::optional<double> floor;
  bool own = false;      // The scaler is ours.
  bool trained = false;  // Some step was surely applied.

  Span records;                  // The lines that report progress.
  std::uint64_t stride = 0;      // The steps between two losses, or 0 if the log does not say.
  std::uint64_t steps_back = 0;  // Losses of an earlier step than the one before them.
  bool counts_steps = false;
  bool one_step_norms = false;  // Each is that of a single step, not a mean over several.
  bool has_epoch_length = false;
  Span finite_losses;
  double first_loss = 0;
  double last_loss = 0;
  double loss_before_last = 0;
  double last_nonzero_loss = 0;
  bool has_negative_loss = false;
  Span bad_losses;
  bool zero_meant_nan = false;

  // How the log ends. Each of these is empty if the run has moved on since.
  Span final_bad_losses;
  Burst final_burst;
  std::uint64_t final_unstepped = 0;  // Since the last applied step.
  std::optional<Abort> abort;
  Warnings warnings;
  std::uint64_t skips_unlogged_until = 0;  // Up to this step our scaler may skip without a line.
  std::optional<Quote> unread;             // The last line about trouble that was not understood.
  bool rising = false;                     // The last few samples are far above their level.
  std::optional<Position> other_rise;      // The same, of a loss that has lines of its own.
  bool must_fall = false;  // The loss jumped as the counter went back, or after opening zeros.
  InARow equal_losses;
  InARow equal_norms;
  InARow zero_rates;
  InARow missing_losses;
  InARow missing_norms;  // Beside a loss, once there has been a norm.
  std::uint64_t final_bad_norms = 0;
  bool ends_in_bad_mean = false;  // Of the loss, beside a finite loss of the step.
  std::uint64_t final_zero_norms = 0;
  bool has_fresh_norm = false;  // The last one is finite, above 0, and not the one before it.
  Recent recent;
  Evaluations evaluations;
  Window last_window;
  std::optional<Position> would_stop;

  // Earlier trouble.
  Burst first_burst;  // Before any step was applied.
  Burst longest_burst;
  std::optional<Abort> earlier_abort;
  Span fatal_bad_losses;    // Those in which an earlier launch ended. They are not in `bad_losses`.
  std::vector<Rise> rises;  // The first few, and the last.
  Span restarts;
  Span unstepped;  // Sound steps whose optimizer did not run.
  std::uint64_t losses_at_last_restart = 0;
  std::uint64_t longest_recovered_bad_losses = 0;
  std::vector<Finding> notes;  // The first few origins and rescues, and the last.
  std::optional<std::uint64_t> losses_at_last_trouble;  // Where a run that ended badly ended.

  Plotted series;

  // The end is the last quarter of the lines that report progress, and from 3 to 32 of them.
  [[nodiscard]] bool is_near_the_end(std::uint64_t records_before) const {
    return records.count - records_before < std::clamp<std::uint64_t>(records.count / 4, 3, 32);
  }
};

}  // namespace scalekeeper::analysis
