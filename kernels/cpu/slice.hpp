// One thread's share of a pass, and the SIMD code that runs it.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "scalekeeper/census.hpp"
#include "scalekeeper/checksums.hpp"
#include "scalekeeper/tensor.hpp"

namespace scalekeeper::cpu {

// Values that are measured and then written while they are still in the L1 cache. It also bounds
// an fp32 partial sum at 256 terms, whose worst rounding error is 8e-6 of the norm.
inline constexpr std::size_t block_values = 4096;

// Four of the widest vectors of fp32.
inline constexpr std::size_t step_values = 64;

// At most `block_values` values, in whole steps.
using Block = Tensor;

// A random word for each word of the largest block. The second sum's keys start one vector later.
inline constexpr std::size_t second_key_shift = 16;
using ChecksumKeys = std::array<std::uint32_t, block_values + second_key_shift>;
const ChecksumKeys& checksum_keys();

struct Cursor {
  std::size_t tensor;
  std::size_t index;
};

struct Task {
  Pass pass;
  Tensors tensors;
  float multiplier;
  // Results that replace other values go straight to memory, which saves reading those first.
  bool bypasses_cache;
  Checksums* checksums = nullptr;  // For a write-back to record, or a refresh to trust.
};

// The values from `begin` up to `end`, which may span many tensors.
struct Slice : Task {
  Cursor begin;
  Cursor end;

  // Calls `visit(values, place)` for each tensor's part, where `place` is that of its first value.
  template <class Visit>
  void for_each_part(const Visit& visit) const {
    for (std::size_t t = begin.tensor; t < std::min(end.tensor + 1, tensors.size()); ++t) {
      const std::size_t from = t == begin.tensor ? begin.index : 0;
      const std::size_t to = t == end.tensor ? end.index : tensors[t].count;
      if (from == to) continue;
      visit(part_of(tensors[t], from, to - from), Place{0, static_cast<std::uint32_t>(t), from});
    }
  }

  static Tensor part_of(const Tensor& whole, std::size_t from, std::size_t count) {
    return {.data = static_cast<char*>(whole.data) + (from * size_of(whole.dtype)),
            .count = count,
            .dtype = whole.dtype,
            .master = whole.master != nullptr ? whole.master + from : nullptr};
  }
};

// Runs on the best instruction set that the CPU has.
Census run_slice(const Slice& slice);

}  // namespace scalekeeper::cpu
