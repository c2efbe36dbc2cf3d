// Counts skipped steps. When lines, counters and NaN norms disagree, the largest count is used.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "analysis/log/event.hpp"

namespace scalekeeper::analysis {

// The steps between two records that both count optimizer steps.
struct Window {
  std::uint64_t steps = 0;
  std::uint64_t skipped = 0;
  std::uint64_t unprinted = 0;  // Those of the skips that had no line of their own.
  bool went_back = false;       // The run was restarted from an earlier step.
};

class Tally {
 public:
  void count_lines(std::uint64_t count) {
    lines_ += count;
    lines_in_window_ += count;
  }

  // A norm that is not finite was a skip only if something guarded the step. Otherwise the step
  // was applied, and ruined the weights.
  void count_bad_norm() { ++bad_norms_; }
  void forget_unguarded_norms() { bad_norms_ = is_guarded_ ? bad_norms_ : 0; }
  void note_guard() { is_guarded_ = true; }
  [[nodiscard]] bool is_guarded() const { return is_guarded_; }
  [[nodiscard]] bool has_bad_norms() const { return bad_norms_ > 0; }

  // By a scale that has halved, or a counter whose exact meaning is unknown.
  void count_implied(std::uint64_t count) { implied_ += count; }

  // Nothing for a record that repeats the step before it, as another process's does.
  std::optional<Window> close_window(const Event& record) {
    const auto step = static_cast<std::uint64_t>(record[Field::step]);
    const bool counts = record.has(Field::total) || record.has(Field::recent);
    const bool late_copy = step_ && step <= *step_ && *step_ - step <= stride_ && step > stride_;
    if (step_ == step || late_copy || (!counts && has_counter_)) return std::nullopt;
    has_counter_ = counts;

    Window window{.went_back = step_ > step};
    const bool follows = step_ < step && step_;
    auto counted = static_cast<std::uint64_t>(record.get(Field::recent).value_or(0));
    if (record.has(Field::total)) {
      const auto total = static_cast<std::uint64_t>(record[Field::total]);
      const bool resumed = window.went_back && step > stride_;
      counted = follows && total >= total_ ? total - total_ : resumed ? lines_in_window_ : total;
      total_ = total;
    }
    // A log that starts late says nothing of how many steps its first record covers.
    const bool from_zero = !step_ && (record.has(Field::total) || step == counted);
    window.steps = follows     ? stride_ = step - *step_
                   : from_zero ? step
                               : std::max<std::uint64_t>(counted, 1);
    window.skipped = std::max(counted, lines_in_window_);
    window.unprinted = window.skipped - lines_in_window_;
    counted_ += counted;
    steps_ += window.steps;
    lines_in_window_ = 0;
    step_ = step;
    return window;
  }

  [[nodiscard]] std::uint64_t skipped() const {
    if (shows_skips())
      return std::max({lines_, counted_ + lines_in_window_, is_guarded_ ? bad_norms_ : 0});
    return std::max(is_guarded_ ? bad_norms_ : 0, implied_);
  }

  // By lines of their own or by a counter.
  [[nodiscard]] bool shows_skips() const { return lines_ + counted_ > 0; }
  [[nodiscard]] std::uint64_t steps() const { return steps_; }  // 0 if the log does not count them.
  [[nodiscard]] std::uint64_t stride() const { return stride_; }
  [[nodiscard]] bool has_counter() const { return has_counter_; }

 private:
  std::uint64_t lines_ = 0;
  std::uint64_t lines_in_window_ = 0;
  std::uint64_t counted_ = 0;
  std::uint64_t bad_norms_ = 0;
  std::uint64_t implied_ = 0;
  std::uint64_t steps_ = 0;
  std::optional<std::uint64_t> step_;
  std::uint64_t stride_ = 0;
  std::uint64_t total_ = 0;
  bool has_counter_ = false;
  bool is_guarded_ = false;
};

}  // namespace scalekeeper::analysis
