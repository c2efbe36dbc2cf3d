// Tells a new skip from another process's line about the same one.
//
// Processes with labels are followed one by one. Those without are told apart by counting: if a
// change of scale usually shows eight times in a row, eight equal lines are one skip.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <unordered_map>

#include "analysis/log/event.hpp"

namespace scalekeeper::analysis {

class Copies {
 public:
  // Learns how many processes print each skip under one label. Call it ahead of is_new().
  void survey(std::span<const Event> events);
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

  // Equal lines with no progress or pause between them.
  struct Group {
    int lines = 0;
    int weight = 0;
    double time = 0;
  };

  void close_groups();
  bool is_new_for(Source& source, std::uint64_t signature) const;

  std::map<std::pair<std::uint64_t, std::uint64_t>, Group> groups_;  // By source and signature.
  std::map<int, std::int64_t> votes_;                                // For each size of group.
  int copies_ = 1;
  std::uint64_t progress_ = 0;
  std::unordered_map<std::uint64_t, Source> sources_;
  std::deque<std::uint64_t> recent_;  // The signatures of the latest skips.
  std::uint64_t skips_ = 0;
};

}  // namespace scalekeeper::analysis
