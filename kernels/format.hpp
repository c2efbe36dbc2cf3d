// The bit layout of each gradient type, as the SIMD and CUDA kernels need it.
#pragma once

#include <cstdint>
#include <type_traits>

#include "scalekeeper/tensor.hpp"

namespace scalekeeper {

// Without its sign, a value's bits order as its magnitude does, with Inf and then NaN on top.
// So an integer maximum cannot lose a NaN, as a floating-point one can.
template <DType Type>
struct Format {
  using Bits = std::conditional_t<Type == DType::fp32, std::uint32_t, std::uint16_t>;

  static constexpr Bits sign = Bits{1} << (8 * sizeof(Bits) - 1);
  static constexpr Bits magnitude = sign - 1;
  static constexpr Bits inf = Type == DType::fp16   ? 0x7c00
                              : Type == DType::bf16 ? 0x7f80
                                                    : 0x7f800000;
};

// The largest fp32 magnitude that rounds to a finite value of `dtype`.
SCALEKEEPER_HD constexpr float rounding_limit(DType dtype) {
  return dtype == DType::fp16   ? 0x1.ffdffep15F
         : dtype == DType::bf16 ? 0x1.fefffep127F
                                : 0x1.fffffep127F;
}

// Whether up to 2^12 squares can be summed in fp32, given the largest magnitude among them: the
// sum cannot overflow, and squares that underflow are 2^-46 of the largest or less.
SCALEKEEPER_HD constexpr bool squares_fit_fp32(float max_abs) {
  return max_abs == 0 || (max_abs >= 0x1p-40F && max_abs <= 0x1p55F);
}

// A power of two that brings values whose squares do not fit fp32 to where they do.
struct Shift {
  float factor;
  double undo_squared;  // 1 / factor^2
};

SCALEKEEPER_HD constexpr Shift shift_towards_one(float max_abs) {
  if (max_abs > 1) return {0x1p-80F, 0x1p160};
  return max_abs > 0x1p-100F ? Shift{0x1p80F, 0x1p-160} : Shift{0x1p120F, 0x1p-240};
}

// Calls `body.template operator()<dtype>()`, which turns a run-time type into a compile-time one.
template <class Body>
SCALEKEEPER_HD void with_type(DType dtype, const Body& body) {
  if (dtype == DType::fp16) {
    body.template operator()<DType::fp16>();
  } else if (dtype == DType::bf16) {
    body.template operator()<DType::bf16>();
  } else {
    body.template operator()<DType::fp32>();
  }
}

}  // namespace scalekeeper
