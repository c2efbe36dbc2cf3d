// The kernel: a block walks its share of the list, and the last block to finish merges all shares.
// NOLINTBEGIN(*-c-arrays): std::array is host code
#pragma once

#include <cstdint>

#include "kernels/cuda/thread.cuh"
#include "scalekeeper/cuda/kernels.hpp"

namespace scalekeeper::cuda {

// The block runs values `begin` to `end` of a tensor: single values up to a 16-byte boundary,
// then vectors, then single values again.
template <Pass Kind, DType Type>
__device__ __forceinline__ void run_span(Census& census, const Segment& segment,
                                         std::uint64_t begin, std::uint64_t end, float multiplier) {
  constexpr unsigned width = vector_values<Type>;
  const auto* data = static_cast<const typename Format<Type>::Bits*>(segment.data);
  const std::uint64_t skew = reinterpret_cast<std::uintptr_t>(data + begin) % 16 / sizeof(*data);
  const std::uint64_t body = lesser(begin + ((width - skew) % width), end);
  const std::uint64_t vectors = (end - body) / width;
  const std::uint64_t tail = body + (vectors * width);

  const auto run_single = [&](std::uint64_t index) {
    float value[1];
    load<Type>(data, index, false, value);
    process<Kind, Type>(census, segment, index, value, multiplier);
  };

  if (begin + threadIdx.x < body) run_single(begin + threadIdx.x);
  const auto* source = reinterpret_cast<const uint4*>(data + body);
  for (std::uint64_t round = threadIdx.x; round < vectors;
       round += std::uint64_t{loads_in_flight} * block_threads) {
    uint4 loaded[loads_in_flight] = {};
#pragma unroll
    for (unsigned k = 0; k < loads_in_flight; ++k) {
      const std::uint64_t v = round + (std::uint64_t{k} * block_threads);
      if (v < vectors) loaded[k] = __ldcg(source + v);
    }
#pragma unroll
    for (unsigned k = 0; k < loads_in_flight; ++k) {
      const std::uint64_t v = round + (std::uint64_t{k} * block_threads);
      if (v < vectors) {
        float values[width];
        unpack<Type>(loaded[k], values);
        process<Kind, Type>(census, segment, body + (v * width), values, multiplier);
      }
    }
  }
  if (tail + threadIdx.x < end) run_single(tail + threadIdx.x);
}

// The last segment that starts at or before `chunk`.
__device__ __forceinline__ std::uint32_t find_segment(const Segment* segments, std::uint32_t count,
                                                      std::uint64_t chunk) {
  std::uint32_t low = 0;
  while (count > 1) {
    const std::uint32_t half = count / 2;
    if (segments[low + half].first_chunk <= chunk) low += half;
    count -= half;
  }
  return low;
}

// Merges the threads' censuses in a fixed order. The result is valid in thread 0.
__device__ __forceinline__ Census merge_block(Census mine) {
  // A __shared__ variable cannot have Census's default member initialisers.
  __shared__ std::uint64_t storage[sizeof(Census) * block_threads / sizeof(std::uint64_t)];
  auto* shared = reinterpret_cast<Census*>(storage);
  for (unsigned half = block_threads / 2; half > 0; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) shared[threadIdx.x] = mine;
    __syncthreads();
    if (threadIdx.x < half) mine = merge(mine, shared[threadIdx.x + half]);
  }
  return mine;
}

// Whichever block finishes last merges the blocks' censuses, always in the same order.
__device__ __forceinline__ void merge_grid(const Census& of_block, Scratch* scratch) {
  __shared__ bool last;
  if (threadIdx.x == 0) {
    scratch->of_block[blockIdx.x] = of_block;
    __threadfence();  // The census is visible before the count says so.
    last = atomicInc(&scratch->blocks_done, gridDim.x - 1) == gridDim.x - 1;
    __threadfence();  // And the others' censuses are read only after the count.
  }
  __syncthreads();
  if (!last) return;
  Census total;
  for (unsigned b = threadIdx.x; b < gridDim.x; b += block_threads) {
    total = merge(total, scratch->of_block[b]);
  }
  total = merge_block(total);
  if (threadIdx.x == 0) scratch->total = total;
}

template <Pass Kind>
__global__ void __launch_bounds__(block_threads)
    pass_kernel(const Segment* segments, std::uint32_t segment_count, std::uint64_t chunk_count,
                Multiplier given, Scratch* scratch) {
  const float multiplier = given.on_device != nullptr ? *given.on_device : given.value;
  std::uint64_t chunk = chunk_count * blockIdx.x / gridDim.x;
  const std::uint64_t end_chunk = chunk_count * (blockIdx.x + 1) / gridDim.x;

  Census census;
  for (std::uint32_t s = find_segment(segments, segment_count, chunk); chunk < end_chunk; ++s) {
    const Segment segment = segments[s];
    const std::uint64_t begin = (chunk - segment.first_chunk) * chunk_values;
    const std::uint64_t end =
        lesser((end_chunk - segment.first_chunk) * chunk_values, segment.count);
    with_type(segment.dtype,
              [&]<DType Type>() { run_span<Kind, Type>(census, segment, begin, end, multiplier); });
    chunk = segment.first_chunk + chunks_in(end);
  }
  if constexpr (takes_census(Kind)) merge_grid(merge_block(census), scratch);
}

inline auto kernel_for(Pass pass) {
  if (pass == Pass::census) return pass_kernel<Pass::census>;
  if (pass == Pass::multiply) return pass_kernel<Pass::multiply>;
  if (pass == Pass::unscale) return pass_kernel<Pass::unscale>;
  if (pass == Pass::refresh) return pass_kernel<Pass::refresh>;
  return pass_kernel<Pass::accumulate>;
}

}  // namespace scalekeeper::cuda
// NOLINTEND(*-c-arrays)
