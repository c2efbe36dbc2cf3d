// Hands a log's events to one Follower for each optimizer.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "analysis/log/explain.hpp"
#include "analysis/log/follower.hpp"

namespace scalekeeper::analysis {

class Followers {
 public:
  void follow(std::span<const Event> events);
  // `findings` are those that were made while reading.
  Explanation finish(std::vector<Finding> findings) &&;

 private:
  void hand_out(std::span<const Event> events);
  void count_skipped_step(const Event& event);

  // The first events are held back, so that most logs are looked over whole before they are judged.
  bool is_holding_ = true;
  std::vector<Event> held_;
  std::deque<std::string> held_texts_;
  std::size_t held_bytes_ = 0;

  std::map<std::uint32_t, Follower> followers_;
  std::map<std::uint32_t, std::vector<Event>> batches_;
  // Steps in which any optimizer skipped.
  std::uint64_t skipped_steps_ = 0;
  double last_skipped_step_ = -1;
};

}  // namespace scalekeeper::analysis
