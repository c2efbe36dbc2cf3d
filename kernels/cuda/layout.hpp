// How the values of a list are shared out among blocks and threads.
#pragma once

#include <cstdint>

#include "scalekeeper/census.hpp"
#include "scalekeeper/tensor.hpp"

namespace scalekeeper::cuda {

inline constexpr unsigned warp_threads = 32;
inline constexpr unsigned block_warps = 8;
inline constexpr unsigned block_threads = block_warps * warp_threads;
// Caps the registers of a thread, so that enough loads are under way on each multiprocessor.
// A sum holds its masters too, and would spill.
template <Pass Kind>
inline constexpr unsigned min_resident_blocks = Kind == Pass::accumulate ? 2 : 3;
// Independent 16-byte loads that a thread issues before it uses one, to hide memory latency.
inline constexpr unsigned loads_in_flight = 4;
// The unit of work: what a warp loads in one round of a 16-bit tensor.
inline constexpr std::uint64_t chunk_values = std::uint64_t{warp_threads} * loads_in_flight * 8;
// A few waves on the largest cards, and few enough for one block to merge their results quickly.
// It does not depend on the card, so neither does the order of the sums.
inline constexpr unsigned max_blocks = 2048;

SCALEKEEPER_HD constexpr std::uint64_t chunks_in(std::uint64_t values) {
  return (values + chunk_values - 1) / chunk_values;
}

constexpr unsigned blocks_for(std::uint64_t chunks) {
  const std::uint64_t one_chunk_a_warp = (chunks + block_warps - 1) / block_warps;
  return static_cast<unsigned>(clamped<std::uint64_t>(one_chunk_a_warp, 1, max_blocks));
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
