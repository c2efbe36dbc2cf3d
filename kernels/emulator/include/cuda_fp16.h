// NOLINTBEGIN: these names are CUDA's
#pragma once

#include "kernels/scalar.hpp"

struct __half {
  std::uint16_t bits;
};

inline __half __ushort_as_half(std::uint16_t bits) { return {bits}; }
inline std::uint16_t __half_as_ushort(__half value) { return value.bits; }

inline float __half2float(__half value) {
  return scalekeeper::scalar::widen(scalekeeper::DType::fp16, value.bits);
}

inline __half __float2half_rn(float value) {
  return {static_cast<std::uint16_t>(scalekeeper::scalar::narrow(scalekeeper::DType::fp16, value))};
}
// NOLINTEND
