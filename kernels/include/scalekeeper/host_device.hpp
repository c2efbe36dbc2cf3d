#pragma once

// Marks a function that the host and the GPU both run, from one source.
#ifdef __CUDACC__
#define SCALEKEEPER_HD __host__ __device__
#else
#define SCALEKEEPER_HD
#endif

namespace scalekeeper {

// std::min, std::max and std::clamp are host functions under nvcc.
template <class T>
SCALEKEEPER_HD constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SCALEKEEPER_HD constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
SCALEKEEPER_HD constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

}  // namespace scalekeeper
