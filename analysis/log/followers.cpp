#include "analysis/log/followers.hpp"

#include <algorithm>
#include <utility>

#include "analysis/log/quotes.hpp"
#include "scalekeeper/config.hpp"

namespace scalekeeper::analysis {
namespace {

constexpr std::size_t events_held = 40'000;
constexpr std::size_t bytes_held = std::size_t{4} << 20;

std::uint32_t optimizer_of(const Event& event) {
  return static_cast<std::uint32_t>(
      std::min<double>(event.get(Field::optimizer).value_or(0), max_optimizers - 1));
}

}  // namespace

void Followers::follow(std::span<const Event> events) {
  if (!is_holding_) {
    hand_out(events);
    return;
  }
  for (const Event& event : events) {
    held_.push_back(event);
    if (event.text.empty()) continue;
    const std::size_t kept = event.meaning == Meaning::note ? event.text.size() : longest_quote + 1;
    held_.back().text = held_texts_.emplace_back(event.text.substr(0, kept));
    held_bytes_ += held_texts_.back().size();
  }
  is_holding_ = held_.size() < events_held && held_bytes_ < bytes_held;
  if (!is_holding_) hand_out(std::exchange(held_, {}));
}

void Followers::count_skipped_step(const Event& event) {
  const bool is_skipped_record =
      event.has(Field::own) && event.has(Field::step) && event.get(Field::recent) > 0;
  if (!is_skipped_record && event.meaning != Meaning::numbered_skip) return;
  const double step = is_skipped_record ? event[Field::step] : event.get(Field::id).value_or(0);
  if (std::exchange(last_skipped_step_, step) != step) ++skipped_steps_;
}

void Followers::hand_out(std::span<const Event> events) {
  bool has_several = followers_.size() > 1;
  for (const Event& event : events) {
    if (!event.has(Field::own) && !event.has(Field::optimizer)) continue;
    count_skipped_step(event);
    has_several = has_several || optimizer_of(event) > 0;
  }
  if (!has_several) {
    followers_[0].follow(events);
    return;
  }
  batches_[0];
  for (const Event& event : events) batches_[optimizer_of(event)].push_back(event);
  for (auto& [optimizer, batch] : batches_) followers_[optimizer].follow(std::exchange(batch, {}));
}

Explanation Followers::finish(std::vector<Finding> findings) && {
  hand_out(held_);
  std::map<std::uint32_t, Explanation> parts;
  for (auto& [optimizer, follower] : followers_)
    parts[optimizer] = diagnose(std::move(follower).finish(), std::exchange(findings, {}));
  if (parts.size() == 1) return std::move(parts[0]);
  Explanation whole = combine_optimizers(std::move(parts));
  whole.skipped_steps = std::max(whole.skipped_steps, skipped_steps_);
  return whole;
}

}  // namespace scalekeeper::analysis
