// Errors and ownership over the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>

namespace scalekeeper::cuda {

class Error : public std::runtime_error {
 public:
  Error(cudaError_t code, const char* doing)
      : std::runtime_error(std::string("CUDA error while ") + doing + ": " +
                           cudaGetErrorString(code)),
        code_(code) {}

  [[nodiscard]] cudaError_t code() const { return code_; }

 private:
  cudaError_t code_;
};

inline void require(cudaError_t status, const char* doing) {
  if (status != cudaSuccess) throw Error(status, doing);
}

template <auto Release>
struct Deleter {
  void operator()(auto* resource) const { Release(resource); }
};

// Owns one or more uninitialised values in device memory.
template <class T>
using DeviceMemory = std::unique_ptr<T, Deleter<cudaFree>>;

template <class T>
[[nodiscard]] DeviceMemory<T> allocate(std::size_t count = 1) {
  void* memory = nullptr;
  require(cudaMalloc(&memory, count * sizeof(T)), "allocating device memory");
  return DeviceMemory<T>(static_cast<T*>(memory));
}

// Owns bytes that may have come from a framework's allocator.
using Memory = std::shared_ptr<void>;
using Allocator = std::function<Memory(std::size_t bytes)>;

[[nodiscard]] inline Memory allocate_bytes(std::size_t bytes) { return allocate<char>(bytes); }

[[nodiscard]] inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  require(cudaStreamIsCapturing(stream, &status), "asking about a capture");
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace scalekeeper::cuda
