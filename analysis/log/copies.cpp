#include "analysis/log/copies.hpp"

#include <algorithm>
#include <bit>
#include <boost/container_hash/hash.hpp>
#include <cmath>
#include <map>

namespace scalekeeper::analysis {
namespace {

constexpr std::size_t source_limit = 1 << 16;
constexpr std::size_t recent_limit = 64;  // How many skips one process may lag behind.
// Equal lines further apart than this are different skips. A scale takes long to grow back, while
// steps at the floor follow each other at once.
constexpr double regrowth_seconds = 10;
constexpr double step_seconds = 0.05;
// A change of scale is far surer evidence of the number of processes than a line that may repeat.
constexpr int weight_of_a_change = 16;

std::uint64_t signature_of(const Event& skip) {
  std::size_t seed = 1;
  for (const Field field : {Field::from, Field::scale, Field::id})
    boost::hash_combine(seed, std::bit_cast<std::uint64_t>(skip.get(field).value_or(-1)));
  return seed;
}

// The lines that one skip prints under one label can differ, and must be counted apart.
std::uint64_t source_of(const Event& skip) {
  std::size_t seed = skip.source;
  boost::hash_combine(seed, skip.meaning);
  return seed;
}

// Such a line can be printed for many steps in a row.
bool may_repeat(const Event& skip) {
  return !skip.has(Field::scale) || skip[Field::scale] == 0 ||
         skip.get(Field::from) == skip[Field::scale];
}

}  // namespace

void Copies::close_groups() {
  for (const auto& [key, group] : groups_) votes_[group.lines] += group.weight;
  groups_.clear();
}

void Copies::survey(std::span<const Event> events) {
  for (const Event& event : events) {
    if (!groups_.empty() && (event.is_progress() || groups_.size() >= source_limit)) close_groups();
    if (!event.is_skip() || event.meaning == Meaning::numbered_skip) continue;
    if (may_repeat(event) && event.time < 0) continue;
    Group& group = groups_[{source_of(event), signature_of(event)}];
    if (group.lines > 0 &&
        std::abs(event.time - group.time) > (may_repeat(event) ? step_seconds : regrowth_seconds)) {
      votes_[group.lines] += group.weight;
      group.lines = 0;
    }
    group.weight = may_repeat(event) ? 1 : weight_of_a_change;
    if (group.lines++ == 0) group.time = event.time;
  }
  std::map<int, std::int64_t> votes = votes_;
  for (const auto& [key, group] : groups_) votes[group.lines] += group.weight;
  // A group that a line of progress cut in two votes for smaller sizes, so ties go to the larger.
  for (std::int64_t most = 0; const auto& [lines, count] : votes) {
    if (count >= most) copies_ = lines;
    most = std::max(most, count);
  }
}

void Copies::restart() {
  sources_.clear();
  recent_.clear();
  skips_ = 0;
}

bool Copies::is_new_for(Source& source, std::uint64_t signature) const {
  for (Run& run : source.runs) {
    if (run.signature != signature) continue;
    const std::uint64_t age = progress_ - run.progress;
    const bool complete = run.lines % copies_ == 0;
    if (age > 1 || (complete && (age == 1 || &run != &source.runs[source.newest]))) {
      run = {};
      break;
    }
    // Rounding forgives lines that were lost or garbled.
    const auto skips = [&] {
      return std::max<std::int64_t>(1,
                                    ((2 * run.lines) + copies_ - 1) / (2 * std::int64_t{copies_}));
    };
    const std::int64_t before = skips();
    ++run.lines;
    run.progress = progress_;
    return skips() > before;
  }
  source.newest = (source.newest + 1) % source.runs.size();
  source.runs[source.newest] = {signature, progress_, 1};
  return true;
}

bool Copies::is_new(const Event& skip) {
  if (sources_.size() >= source_limit) sources_.clear();
  const std::uint64_t signature = signature_of(skip);
  Source& source = sources_[source_of(skip)];
  if (skip.meaning == Meaning::numbered_skip) {
    source.reached = 0;
  } else if (!is_new_for(source, signature)) {
    return false;
  }
  // Has another process told of this skip already?
  const std::uint64_t oldest = skips_ - recent_.size();
  for (std::uint64_t n = std::max(source.reached, oldest); n < skips_; ++n) {
    if (recent_[n - oldest] != signature) continue;
    source.reached = n + 1;
    return false;
  }
  recent_.push_back(signature);
  if (recent_.size() > recent_limit) recent_.pop_front();
  source.reached = ++skips_;
  return true;
}

}  // namespace scalekeeper::analysis
