#include "analysis/log/recent.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

namespace scalekeeper::analysis {
namespace {

constexpr std::uint64_t short_window = 100;
constexpr std::uint64_t long_window = 400;
constexpr std::uint64_t first_losses = 4;
// Guessing among a million classes gives a cross-entropy of 14.
constexpr double large_loss = 20;

}  // namespace

void Recent::lose_steps(std::uint64_t count, bool in_warmup) {
  if (count == 0) return;
  if (in_warmup) {
    warmup_end_ = now_;
  } else if (!lost_.empty() && lost_.back().time == now_) {
    lost_.back().count += count;
  } else {
    if (lost_.size() == long_window) lost_.pop_front();
    lost_.push_back({now_, count});
  }
}

void Recent::forget_losses() {
  value_count_ = 0;
  loss_leap = Recent().loss_leap;
}

void Recent::add_loss(double loss) {
  loss_leap.add(loss);
  if (value_count_ == 0) {
    first_loss_ = highest_loss_ = highest_held_ = loss;
  } else {
    highest_loss_ = std::max(highest_loss_, loss);
    highest_held_ = std::max(highest_held_, std::min(loss, loss_at_age(0)));
  }
  values_[value_count_++ % values_.size()] = loss;
  level_ += value_count_ < 32 ? (loss - level_) / static_cast<double>(value_count_)
                              : (loss - level_) / 32;
  if (value_count_ <= first_losses) first_level_ = lowest_level_ = level_;
  lowest_level_ = std::min(lowest_level_, level_);
}

bool Recent::loss_has_doubled() const {
  const std::uint64_t last_losses = std::clamp<std::uint64_t>(value_count_ / 4, 3, 6);
  if (value_count_ < first_losses + last_losses || lowest_level_ <= 0) return false;
  const double limit = std::max(2 * lowest_level_, (first_level_ + lowest_level_) / 2);
  for (std::uint64_t age = 0; age < last_losses; ++age) {
    if (loss_at_age(age) <= limit) return false;
  }
  return true;
}

double Recent::final_level() const {
  std::vector<double> last(std::clamp<std::uint64_t>(value_count_ / 4, 1, 9));
  for (std::size_t age = 0; age < last.size(); ++age) last[age] = loss_at_age(age);
  std::ranges::sort(last);
  return last[last.size() / 2];
}

bool Recent::loss_blew_up_for_good() const {
  // A loss that starts at 0 or ends small, as GRPO's does, has spikes that do no harm.
  if (value_count_ < first_losses || first_loss_ <= 1e-3) return false;
  const double end = final_level();
  const double start = std::max(first_loss_, 1.0);
  if (highest_loss_ > 10 * start) return end > std::max(0.9 * first_loss_, 0.5);
  // A lesser rise counts if it lasted, and undid what had been learned.
  return highest_held_ > 2 * start && end > start && lowest_level_ < 0.9 * first_loss_ &&
         end > 1.25 * lowest_level_;
}

bool Recent::loss_stays_large() const {
  return value_count_ >= first_losses && final_level() > std::max(large_loss, 0.8 * first_loss_) &&
         !loss_has_fallen();
}

bool Recent::loss_has_fallen() const {
  return loss_falls(value_count_) ||
         (value_count_ > values_.size() && first_level_ - level_ > std::abs(first_level_) / 5);
}

void Recent::restart() {
  const std::uint64_t now = now_;
  *this = {};
  now_ = warmup_end_ = now;
}

Share Recent::lost_among(std::uint64_t steps) const {
  const std::uint64_t in_whole_strides = (steps + stride_ - 1) / stride_ * stride_;
  Share share{0, std::min(in_whole_strides, now_ - std::min(warmup_end_, now_))};
  for (const Lost& lost : lost_) {
    if (lost.time + in_whole_strides > now_) share.part += lost.count;
  }
  // A log that counts no steps gives no share.
  return share.whole == 0 ? Share{} : Share{share.part, std::max(share.part, share.whole)};
}

Share Recent::lost_steps() const {
  const Share lately = lost_among(short_window);
  const Share longer = lost_among(long_window);
  return !lately.exceeds(10) && lately.exceeds(20) && longer.exceeds(10) ? longer : lately;
}

bool Recent::loss_falls(std::uint64_t count) const {
  const std::uint64_t half = std::min<std::uint64_t>({count, value_count_, values_.size()}) / 2;
  if (half < 2) return false;
  const auto samples = static_cast<double>(half);
  double earlier = 0;
  double later = 0;
  for (std::uint64_t age = 0; age < half; ++age) {
    later += loss_at_age(age) / samples;
    earlier += loss_at_age(half + age) / samples;
  }
  // Noise is what is left of the change from one loss to the next, once the trend is taken out.
  const double fall = earlier - later;
  double variance = 0;
  for (std::uint64_t age = 0; age + 1 < 2 * half; ++age)
    variance +=
        std::pow(loss_at_age(age + 1) - loss_at_age(age) - (fall / samples), 2) / (4 * samples - 2);
  return fall > 0.02 * std::abs(earlier) && fall > 4 * std::sqrt(2 * variance / samples);
}

}  // namespace scalekeeper::analysis
