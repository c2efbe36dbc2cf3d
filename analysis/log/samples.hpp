#pragma once

#include <cstdint>
#include <vector>

#include "analysis/log/position.hpp"

namespace scalekeeper::analysis {

// A series for a plot, in bounded memory. When it is full, neighbours merge into their lowest and
// highest, so that spikes survive.
class Samples {
 public:
  struct Sample {
    double x;
    double line;
    double value;
  };

  struct Bucket {
    Sample low;
    Sample high;

    void take(const Bucket& other) {
      if (other.low.value < low.value) low = other.low;
      if (other.high.value >= high.value) high = other.high;
    }
  };

  void add(const Position& at, double value) {
    const Sample sample{at.x, static_cast<double>(at.line), value};
    if ((filled_++ & (width_ - 1)) != 0) {
      buckets_.back().take({sample, sample});
      return;
    }
    if (buckets_.size() == capacity) {
      for (std::size_t i = 0; i < capacity / 2; ++i) {
        buckets_[i] = buckets_[2 * i];
        buckets_[i].take(buckets_[(2 * i) + 1]);
      }
      buckets_.resize(capacity / 2);
      width_ *= 2;
    }
    buckets_.push_back({sample, sample});
  }

  [[nodiscard]] const std::vector<Bucket>& buckets() const { return buckets_; }

 private:
  static constexpr std::size_t capacity = 4096;

  std::vector<Bucket> buckets_;
  std::uint64_t width_ = 1;  // A power of two.
  std::uint64_t filled_ = 0;
};

}  // namespace scalekeeper::analysis
