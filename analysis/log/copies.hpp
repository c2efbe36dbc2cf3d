// Tells a new skip from another process's line about the same one.
//
// Processes with labels are followed one by one. Those without are told apart by counting: if a
// change of scale usually shows eight times in a row, eight equal lines are one skip.
#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <unordered_map>

#include "analysis/log/event.hpp"

namespace scalekeeper::analysis {

// How many processes print each skip under one label, judged from a stretch of events.
int copies_of_each_skip(std::span<const Event> events);

class Copies {
 public:
  void expect(int copies) { copies_ = copies; }
  void note_progress() { ++progress_; }
  void restart();

  bool is_new(const Event& skip);

 private:
  // Equal lines under one label.
  struct Run {
    std::uint64_t signature = 0;
    std::uint64_t progress = 0;  // When its latest line came.
    std::int64_t lines = 0;
  };

  struct Source {
    std::array<Run, 4> runs{};  // Several, as a slow process's lines come among later ones.
    std::size_t newest = 0;
    std::uint64_t reached = 0;  // How many of all the skips it has told of, or missed.
  };

  bool is_new_for(Source& source, std::uint64_t signature) const;

  int copies_ = 1;
  std::uint64_t progress_ = 0;
  std::unordered_map<std::uint64_t, Source> sources_;
  std::deque<std::uint64_t> recent_;  // The signatures of the latest skips.
  std::uint64_t skips_ = 0;
};

}  // namespace scalekeeper::analysis
