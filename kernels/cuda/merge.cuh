// Merges the threads' censuses by warp, block and grid, always in the same order.
// NOLINTBEGIN(*-c-arrays): std::array is host code
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/cuda/layout.hpp"

namespace scalekeeper::cuda {

inline constexpr unsigned all_lanes = 0xffffffff;

__device__ __forceinline__ unsigned lane() { return threadIdx.x % warp_threads; }
__device__ __forceinline__ unsigned warp() { return threadIdx.x / warp_threads; }

// The result is valid in every lane. Usually there are no offenders, and only two fields move.
__device__ __forceinline__ Census merge_warp(Census mine) {
  const bool has_offenders = __ballot_sync(all_lanes, mine.first.known()) != 0;
#pragma unroll
  for (unsigned distance = warp_threads / 2; distance > 0; distance /= 2) {
    const auto swap = [&](auto field) { return __shfl_xor_sync(all_lanes, field, distance); };
    mine.sum_squares += swap(mine.sum_squares);
    mine.max_abs = greater(mine.max_abs, swap(mine.max_abs));
  }
  for (unsigned distance = warp_threads / 2; has_offenders && distance > 0; distance /= 2) {
    const auto swap = [&](auto field) { return __shfl_xor_sync(all_lanes, field, distance); };
    mine = merge(
        mine, {.positive_inf = swap(mine.positive_inf),
               .negative_inf = swap(mine.negative_inf),
               .nan = swap(mine.nan),
               .overflowing = swap(mine.overflowing),
               .first = {swap(mine.first.rank), swap(mine.first.tensor), swap(mine.first.index)}});
  }
  return mine;
}

// The result is valid in the first warp.
__device__ __forceinline__ Census merge_block(Census mine) {
  // A __shared__ variable cannot have Census's default member initialisers.
  __shared__ std::uint64_t storage[sizeof(Census) * block_warps / sizeof(std::uint64_t)];
  auto* of_warp = reinterpret_cast<Census*>(storage);
  mine = merge_warp(mine);
  if (lane() == 0) of_warp[warp()] = mine;
  __syncthreads();
  if (warp() == 0) mine = merge_warp(lane() < block_warps ? of_warp[lane()] : Census{});
  return mine;
}

// Whichever block finishes last merges the blocks' censuses into `scratch->total`.
__device__ __forceinline__ void merge_grid(const Census& mine, Scratch* scratch) {
  Census total = merge_block(mine);
  if (gridDim.x > 1) {
    __shared__ bool last;
    if (threadIdx.x == 0) {
      scratch->of_block[blockIdx.x] = total;
      __threadfence();  // The census is visible before the count says so.
      last = atomicInc(&scratch->blocks_done, gridDim.x - 1) == gridDim.x - 1;
      if (last) __threadfence();  // And the others' censuses are read only after the count.
    }
    __syncthreads();
    if (!last) return;
    total = {};
    for (unsigned b = threadIdx.x; b < gridDim.x; b += block_threads) {
      total = merge(total, scratch->of_block[b]);
    }
    total = merge_block(total);
  }
  if (threadIdx.x == 0) scratch->total = total;
}

}  // namespace scalekeeper::cuda
// NOLINTEND(*-c-arrays)
