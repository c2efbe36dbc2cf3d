// Finds where our scaler would have stopped a run, by feeding it the steps in which the log ends.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "analysis/log/run.hpp"

namespace scalekeeper::analysis {

class FinalTrouble {
 public:
  // The run as it was when the trouble began.
  struct Start {
    bool trained = false;
    std::optional<double> scale;
  };

  // `are_samples`: the steps between two such lines were like them.
  void add_skips(const Position& at, std::uint64_t count, bool are_samples, const Start& start);
  void add_bad_losses(const Position& at, std::uint64_t count, const Start& start);
  void end_skips();
  void end_bad_losses() { bad_losses_.marks.clear(); }

  // With the default settings, and the log's own floor if it has one.
  [[nodiscard]] std::optional<Position> would_stop(const Run& run) const;

 private:
  // Steps in a row.
  struct Streak {
    struct Mark {
      std::uint64_t steps;  // Up to and including this line.
      Position at;
    };

    Start start;
    std::vector<Mark> marks;  // The first few hundred.

    void add(const Position& at, std::uint64_t count, bool are_samples, const Start& now);
    [[nodiscard]] std::uint64_t steps() const { return marks.empty() ? 0 : marks.back().steps; }
    [[nodiscard]] std::optional<Position> position_of(std::uint64_t step) const;
  };

  Streak skips_;
  Streak bad_losses_;
  std::uint64_t skips_before_bad_losses_ = 0;
};

}  // namespace scalekeeper::analysis
