// NOLINTBEGIN: these names are CUDA's
#pragma once

#include "kernels/scalar.hpp"

struct __nv_bfloat16 {
  std::uint16_t bits;
};

inline std::uint16_t __bfloat16_as_ushort(__nv_bfloat16 value) { return value.bits; }

inline __nv_bfloat16 __float2bfloat16_rn(float value) {
  return {static_cast<std::uint16_t>(scalekeeper::scalar::narrow(scalekeeper::DType::bf16, value))};
}
// NOLINTEND
