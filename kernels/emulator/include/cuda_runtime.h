// The part of the CUDA language that scalekeeper's kernels use, as plain C++.
// NOLINTBEGIN: these names and signatures are CUDA's
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <tuple>

#include "cuda_runtime_api.h"
#include "kernels/emulator/grid.hpp"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // Blocks run one at a time.

struct dim3 {
  constexpr dim3(unsigned size = 1) : x(size) {}
  unsigned x;
};

// UndefinedBehaviorSanitizer catches a misaligned access to one, as a GPU would.
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline dim3 threadIdx, blockIdx, gridDim;

void __syncthreads();
inline void __threadfence() {}

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, unsigned distance) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = scalekeeper::emulator::exchange(lanes, bits)[(threadIdx.x % 32) ^ distance];
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline unsigned __ballot_sync(unsigned lanes, bool vote) {
  const auto& votes = scalekeeper::emulator::exchange(lanes, vote);
  unsigned mask = 0;
  for (unsigned lane = 0; lane < 32; ++lane) mask |= votes[lane] << lane;
  return mask;
}

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __ffs(unsigned bits) { return bits != 0 ? std::countr_zero(bits) + 1 : 0; }

inline unsigned atomicInc(unsigned* counter, unsigned limit) {
  const unsigned old = *counter;
  *counter = old >= limit ? 0 : old + 1;
  return old;
}

inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline uint4 __ldcg(const uint4* from) { return *from; }
inline void __stwb(uint4* to, uint4 value) { *to = value; }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmaf_rn(float a, float b, float c) { return std::fma(a, b, c); }

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  cudaStream_t stream;
};

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "a kernel takes at most 4 KB of arguments");
  return scalekeeper::emulator::enqueue_kernel(
      config->gridDim.x, config->blockDim.x, config->stream,
      [kernel, copies = std::tuple<Parameters...>(arguments...)] { std::apply(kernel, copies); });
}
// NOLINTEND
