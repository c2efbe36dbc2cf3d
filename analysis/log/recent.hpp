// What the last stretch of a run looked like.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <deque>

namespace scalekeeper::analysis {

struct Share {
  std::uint64_t part = 0;
  std::uint64_t whole = 0;

  [[nodiscard]] bool exceeds(std::uint64_t one_in) const { return part * one_in > whole; }
};

// Something that happens several times in a row, now and then.
class InARow {
 public:
  void add() { ++count_; }
  void end() {
    if (count_ > longest_before_) longest_before_ = count_;
    count_ = 0;
  }

  [[nodiscard]] std::uint64_t count() const { return count_; }
  // It is going on, and for far longer than it ever did before.
  [[nodiscard]] bool is_unusual(std::uint64_t at_least) const {
    return count_ >= at_least && count_ > 2 * longest_before_;
  }

 private:
  std::uint64_t count_ = 0;
  std::uint64_t longest_before_ = 0;
};

// Which of the last values of a series were not finite. Those before the first good one belong to
// the warmup.
class BadValues {
 public:
  void add(bool is_bad) {
    if (count_ == 0 && is_bad) return;
    bits_ = ((bits_ << 1) | (is_bad ? 1 : 0)) & ((std::uint64_t{1} << kept) - 1);
    if (count_ < kept) ++count_;
  }

  [[nodiscard]] Share share() const {
    return {static_cast<std::uint64_t>(std::popcount(bits_)), count_};
  }

 private:
  static constexpr std::uint64_t kept = 40;

  std::uint64_t bits_ = 0;
  std::uint64_t count_ = 0;
};

// Tells whether a series ends in a few values that are many times higher than all before them,
// and than 1.
class Leap {
 public:
  explicit Leap(double factor) : factor_(factor) {}

  void add(double value) {
    count_ = highest_ > 0 && value > factor_ * std::max(highest_, 1.0) && count_ < longest
                 ? count_ + 1
                 : 0;
    if (count_ == 0) highest_ = std::max(highest_, value);
  }

  [[nodiscard]] bool is_going_on() const { return count_ > 0; }

 private:
  // A longer one is for the divergence detector to judge.
  static constexpr int longest = 16;

  double factor_;
  double highest_ = 0;
  int count_ = 0;
};

class Recent {
 public:
  // Time is counted in steps, and never goes back.
  void set_time(std::uint64_t steps) { now_ = steps; }
  // Skips are reported this many steps at a time.
  void set_stride(std::uint64_t steps) { stride_ = steps > 0 ? steps : 1; }
  void lose_steps(std::uint64_t count, bool in_warmup);
  void add_loss(double loss);
  void forget_losses();
  void restart();

  // Among the last 100 steps after the warmup. If these lost more than one in twenty, among the
  // last 400 if that is worse.
  [[nodiscard]] Share lost_steps() const;

  // Whether the last `count` finite losses fall by clearly more than their noise.
  [[nodiscard]] bool loss_falls(std::uint64_t count) const;

  // Whether a positive loss ends at over twice its lowest level, with half of its progress undone.
  [[nodiscard]] bool loss_has_doubled() const;

  // Whether a positive loss rose to many times its first value, and ends no lower than that value.
  [[nodiscard]] bool loss_blew_up_for_good() const;

  // Whether it ends about where it began or higher, and above any usual cross-entropy.
  [[nodiscard]] bool loss_stays_large() const;

  // Whether it ends well below where it began.
  [[nodiscard]] bool loss_has_fallen() const;

  BadValues losses;
  BadValues zeros;  // Losses of 0 that nothing vouches for.
  BadValues norms;
  Leap loss_leap{10};
  Leap norm_leap{10'000};

 private:
  struct Lost {
    std::uint64_t time;
    std::uint64_t count;
  };

  [[nodiscard]] Share lost_among(std::uint64_t steps) const;
  [[nodiscard]] double loss_at_age(std::uint64_t age) const {
    return values_[(value_count_ - 1 - age) % values_.size()];
  }
  [[nodiscard]] double final_level() const;  // The median of the last few losses.

  std::uint64_t now_ = 0;
  std::uint64_t warmup_end_ = 0;
  std::uint64_t stride_ = 1;
  std::deque<Lost> lost_;
  std::array<double, 64> values_{};
  std::uint64_t value_count_ = 0;
  double level_ = 0;  // A moving mean of the loss.
  double first_level_ = 0;
  double lowest_level_ = 0;
  double first_loss_ = 0;
  double highest_loss_ = 0;
  double highest_held_ = 0;  // By two losses in a row.
};

}  // namespace scalekeeper::analysis
