// Blocking helpers for checks that run on a GPU or on the emulator.
#pragma once

#include <string>

#include "scalekeeper/cuda/runtime.hpp"

namespace scalekeeper::properties {

#ifdef SCALEKEEPER_EMULATED_CUDA
inline constexpr bool emulated = true;
#else
inline constexpr bool emulated = false;
#endif

// Empty if there is one.
inline std::string why_no_gpu() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  return status == cudaSuccess ? "" : std::string("no GPU: ") + cudaGetErrorString(status);
}

template <class T>
void transfer(T* to, const T* from, std::size_t count, cudaStream_t stream = nullptr) {
  cuda::require(cudaMemcpyAsync(to, from, count * sizeof(T), cudaMemcpyDefault, stream), "copying");
  cuda::require(cudaStreamSynchronize(stream), "waiting for a copy");
}

template <class T>
T fetch(const T* from, cudaStream_t stream = nullptr) {
  T value{};
  transfer(&value, from, 1, stream);
  return value;
}

}  // namespace scalekeeper::properties
