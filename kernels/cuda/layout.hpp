// How the values of a list are shared out among blocks and threads.
#pragma once

#include <cstdint>

#include "scalekeeper/census.hpp"
#include "scalekeeper/tensor.hpp"

namespace scalekeeper::cuda {

inline constexpr unsigned block_threads = 256;
// Independent 16-byte loads that a thread issues before it uses one, to hide memory latency.
inline constexpr unsigned loads_in_flight = 4;
// The unit of work: what a block loads in one round of a 16-bit tensor.
inline constexpr std::uint64_t chunk_values = std::uint64_t{block_threads} * loads_in_flight * 8;
// A few waves on the largest cards, and few enough for one block to merge their results quickly.
// It does not depend on the card, so neither does the order of the sums.
inline constexpr unsigned max_blocks = 2048;

SCALEKEEPER_HD constexpr std::uint64_t chunks_in(std::uint64_t values) {
  return (values + chunk_values - 1) / chunk_values;
}

constexpr unsigned blocks_for(std::uint64_t chunks) {
  return static_cast<unsigned>(clamped<std::uint64_t>(chunks, 1, max_blocks));
}

// A tensor that is not empty. Chunks are numbered through the whole list.
struct Segment {
  void* data;
  float* master;
  std::uint64_t count;
  std::uint64_t first_chunk;
  std::uint32_t tensor;
  DType dtype;
};

struct Scratch {
  unsigned blocks_done;  // Zero between launches.
  Census total;
  Census of_block[max_blocks];  // NOLINT(*-c-arrays): std::array is host code
};

static_assert(sizeof(Segment) == 40 && sizeof(Census) == 64);

}  // namespace scalekeeper::cuda
