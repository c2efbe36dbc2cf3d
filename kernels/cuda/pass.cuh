// The kernel. Each block has a run of the list's chunks, which its warps take in turn.
// NOLINTBEGIN(*-c-arrays): std::array is host code
#pragma once

#include <cstdint>

#include "kernels/cuda/merge.cuh"
#include "kernels/cuda/thread.cuh"
#include "scalekeeper/cuda/kernels.hpp"

namespace scalekeeper::cuda {

// The warp runs one chunk of a tensor, from value `begin`. Its vectors start at the next 16-byte
// boundary. The single values before them are the first chunk's, and those after them belong to the
// chunk in which the vectors end.
template <Pass Kind, DType Type>
__device__ __forceinline__ void run_chunk(Tally& tally, const Segment& segment, std::uint64_t begin,
                                          float multiplier) {
  constexpr unsigned width = vector_values<Type>;
  const auto* data = static_cast<const typename Format<Type>::Bits*>(segment.data) + begin;
  const auto left = static_cast<unsigned>(lesser(segment.count - begin, 2 * chunk_values));
  const unsigned skew = reinterpret_cast<std::uintptr_t>(data) % 16 / sizeof(*data);
  const unsigned head = lesser((width - skew) % width, left);
  const unsigned vectors = lesser<unsigned>(left - head, chunk_values) / width;
  const unsigned tail = head + (vectors * width);

  const auto run_single = [&](unsigned offset) {
    float value[1];
    load<Type>(data, offset, false, value);
    process<Kind, Type>(tally, segment, begin + offset, value, multiplier);
  };

  if (begin == 0 && lane() < head) run_single(lane());
#pragma unroll 1
  for (unsigned round = lane(); round < vectors; round += loads_in_flight * warp_threads) {
    const auto* source = reinterpret_cast<const uint4*>(data + head) + round;
    uint4 loaded[loads_in_flight] = {};
#pragma unroll
    for (unsigned k = 0; k < loads_in_flight; ++k) {
      if (Kind != Pass::write_back && k * warp_threads < vectors - round)
        loaded[k] = __ldcg(source + (k * warp_threads));
    }
    const std::uint64_t index = begin + head + (round * width);
#pragma unroll
    for (unsigned k = 0; k < loads_in_flight; ++k) {
      if (k * warp_threads < vectors - round) {
        float values[width];
        unpack<Type>(loaded[k], values);
        process<Kind, Type>(tally, segment, index + (k * warp_threads * width), values, multiplier);
      }
    }
  }
  if (left - head < chunk_values && tail + lane() < left) run_single(tail + lane());
}

// Of `count` segments from `first`, the last that starts at or before `chunk`. The lanes try 32 at
// once, since each round waits for memory.
__device__ __forceinline__ std::uint32_t find_segment(const Segment* segments, std::uint32_t first,
                                                      std::uint32_t count, std::uint64_t chunk) {
  while (count > 1) {
    const std::uint32_t stride = ((count - 1) / warp_threads) + 1;
    const std::uint32_t tried = lane() * stride;
    const bool reached = tried < count && segments[first + tried].first_chunk <= chunk;
    const std::uint32_t passed = (__popc(__ballot_sync(all_lanes, reached)) - 1) * stride;
    first += passed;
    count = lesser(stride, count - passed);
  }
  return first;
}

template <Pass Kind>
__global__ void __launch_bounds__(block_threads, min_resident_blocks<Kind>)
    pass_kernel(const Segment* segments, std::uint32_t segment_count, std::uint64_t chunk_count,
                Multiplier given, Scratch* scratch) {
  const float multiplier = given.on_device != nullptr ? *given.on_device : given.value;
  std::uint64_t chunk = (chunk_count * blockIdx.x / gridDim.x) + warp();
  const std::uint64_t end_chunk = chunk_count * (blockIdx.x + 1) / gridDim.x;

  Tally tally;
  std::uint32_t s = find_segment(segments, 0, segment_count, chunk);
  for (; chunk < end_chunk; chunk += block_warps) {
    if (chunk - segments[s].first_chunk >= chunks_in(segments[s].count)) {
      // Every segment has a chunk, so the warp's next one is near.
      s = find_segment(segments, s + 1, lesser(segment_count - s - 1, block_warps), chunk);
    }
    const Segment segment = segments[s];
    if (Kind == Pass::multiply && multiplier == 1 && segment.master == nullptr) continue;
    with_type(segment.dtype, [&]<DType Type>() {
      run_chunk<Kind, Type>(tally, segment, (chunk - segment.first_chunk) * chunk_values,
                            multiplier);
    });
  }
  if constexpr (takes_census(Kind)) merge_grid(tally.census(), scratch);
}

inline auto kernel_for(Pass pass) {
  if (pass == Pass::census) return pass_kernel<Pass::census>;
  if (pass == Pass::multiply) return pass_kernel<Pass::multiply>;
  if (pass == Pass::unscale) return pass_kernel<Pass::unscale>;
  if (pass == Pass::refresh) return pass_kernel<Pass::refresh>;
  if (pass == Pass::write_back) return pass_kernel<Pass::write_back>;
  return pass_kernel<Pass::accumulate>;
}

}  // namespace scalekeeper::cuda
// NOLINTEND(*-c-arrays)
