#pragma once

#include <cmath>
#include <cstdint>

#include "scalekeeper/host_device.hpp"

namespace scalekeeper {

// Where a value lies. The default is "nowhere", which sorts after every real place.
struct Place {
  std::uint32_t rank = UINT32_MAX;
  std::uint32_t tensor = UINT32_MAX;  // Position in the list of tensors.
  std::uint64_t index = UINT64_MAX;   // Element within that tensor.

  [[nodiscard]] SCALEKEEPER_HD constexpr bool known() const { return tensor != UINT32_MAX; }

  [[nodiscard]] SCALEKEEPER_HD constexpr bool precedes(const Place& other) const {
    if (rank != other.rank) return rank < other.rank;
    if (tensor != other.tensor) return tensor < other.tensor;
    return index < other.index;
  }

  bool operator==(const Place&) const = default;
};

// What one pass over some gradients found. Magnitudes are those stored, before any multiplier.
// The default is the census of nothing.
struct Census {
  std::uint64_t positive_inf = 0;
  std::uint64_t negative_inf = 0;
  std::uint64_t nan = 0;
  std::uint64_t overflowing = 0;  // Finite values whose result in the destination is not finite.
  double sum_squares = 0;         // Over the finite values.
  float max_abs = 0;              // The largest finite magnitude.
  Place first;                    // The first value that one of the four counts includes.

  [[nodiscard]] SCALEKEEPER_HD constexpr std::uint64_t offenders() const {
    return positive_inf + negative_inf + nan + overflowing;
  }

  [[nodiscard]] SCALEKEEPER_HD double norm() const { return ::sqrt(sum_squares); }

  bool operator==(const Census&) const = default;
};

// The census of two disjoint sets of values: threads, blocks, tensors or shards.
// Commutative, and associative up to the rounding of `sum_squares`.
[[nodiscard]] SCALEKEEPER_HD constexpr Census merge(const Census& a, const Census& b) {
  return {.positive_inf = a.positive_inf + b.positive_inf,
          .negative_inf = a.negative_inf + b.negative_inf,
          .nan = a.nan + b.nan,
          .overflowing = a.overflowing + b.overflowing,
          .sum_squares = a.sum_squares + b.sum_squares,
          .max_abs = greater(a.max_abs, b.max_abs),
          .first = b.first.precedes(a.first) ? b.first : a.first};
}

// The census of two copies of the same values, which count once. Where the copies differ, the
// worse figure stands. Commutative, associative and idempotent.
[[nodiscard]] SCALEKEEPER_HD constexpr Census merge_replicas(const Census& a, const Census& b) {
  Census both = merge(a, b);
  both.positive_inf = greater(a.positive_inf, b.positive_inf);
  both.negative_inf = greater(a.negative_inf, b.negative_inf);
  both.nan = greater(a.nan, b.nan);
  both.overflowing = greater(a.overflowing, b.overflowing);
  both.sum_squares = greater(a.sum_squares, b.sum_squares);
  return both;
}

}  // namespace scalekeeper
