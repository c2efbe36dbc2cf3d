#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <span>
#include <utility>

namespace scalekeeper::properties {

// Where a generator's choices come from: RapidCheck, a fuzzer's bytes, or a seed.
// A source that has run dry answers 0, so the first choice should be the plainest.
class Choose {
 public:
  // `below(n)` gives a number from 0 to n - 1.
  explicit Choose(std::function<std::uint32_t(std::uint32_t)> below) : below_(std::move(below)) {}

  // The same choices on every platform.
  static Choose from_seed(std::uint64_t seed);
  // The bytes must outlive it.
  static Choose from_bytes(std::span<const std::uint8_t> bytes);

  int between(int low, int high) { return low + static_cast<int>(below_(high - low + 1)); }
  bool one_in(int n) { return between(1, n) == n; }

  template <class T>
  T among(std::initializer_list<T> options) {
    return options.begin()[below_(options.size())];
  }

 private:
  std::function<std::uint32_t(std::uint32_t)> below_;
};

}  // namespace scalekeeper::properties
