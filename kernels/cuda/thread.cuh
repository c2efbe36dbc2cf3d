// What one thread does with the values that it is given. Its census covers those values only.
// NOLINTBEGIN(*-c-arrays): std::array is host code
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/cuda/layout.hpp"
#include "kernels/format.hpp"

namespace scalekeeper::cuda {

// One thread's census, in fewer registers. A thread would need a list of 2^49 values to count 2^32.
struct Tally {
  std::uint32_t positive_inf = 0;
  std::uint32_t negative_inf = 0;
  std::uint32_t nan = 0;
  std::uint32_t overflowing = 0;
  double sum_squares = 0;
  float max_abs = 0;
  std::uint32_t first_tensor = Place{}.tensor;
  std::uint64_t first_index = 0;

  [[nodiscard]] __device__ Census census() const {
    const Place first{0, first_tensor, first_index};
    return {positive_inf,
            negative_inf,
            nan,
            overflowing,
            sum_squares,
            max_abs,
            first.known() ? first : Place{}};
  }
};

template <DType Type>
__device__ __forceinline__ float widen(std::uint32_t bits) {
  if constexpr (Type == DType::fp16) {
    return __half2float(__ushort_as_half(static_cast<std::uint16_t>(bits)));
  } else {
    return __uint_as_float(Type == DType::bf16 ? bits << 16 : bits);
  }
}

template <DType Type>
__device__ __forceinline__ std::uint32_t narrow(float value) {
  if constexpr (Type == DType::fp16) {
    return __half_as_ushort(__float2half_rn(value));
  } else if constexpr (Type == DType::bf16) {
    return __bfloat16_as_ushort(__float2bfloat16_rn(value));
  } else {
    return __float_as_uint(value);
  }
}

// The values in 16 bytes.
template <DType Type>
inline constexpr unsigned vector_values = Type == DType::fp32 ? 4 : 8;

template <DType Type>
__device__ __forceinline__ void unpack(const uint4& vector, float* values) {
  const std::uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (unsigned i = 0; i < vector_values<Type>; ++i) {
    values[i] = widen<Type>(Type == DType::fp32 ? words[i % 4] : words[i / 2] >> (16 * (i % 2)));
  }
}

template <DType Type>
__device__ __forceinline__ uint4 pack(const float* values) {
  std::uint32_t words[4] = {};
#pragma unroll
  for (unsigned i = 0; i < vector_values<Type>; ++i) {
    if constexpr (Type == DType::fp32) {
      words[i] = narrow<Type>(values[i]);
    } else {
      words[i / 2] |= narrow<Type>(values[i]) << (16 * (i % 2));
    }
  }
  return make_uint4(words[0], words[1], words[2], words[3]);
}

// Reads `Count` values: 16 bytes at a time if `vectors`, which needs that alignment.
template <DType Type, unsigned Count>
__device__ __forceinline__ void load(const void* data, std::uint64_t index, bool vectors,
                                     float (&values)[Count]) {
  const auto* from = static_cast<const typename Format<Type>::Bits*>(data) + index;
  if constexpr (Count > 1) {
    if (vectors) {
#pragma unroll
      for (unsigned i = 0; i < Count; i += vector_values<Type>) {
        const uint4 vector = *reinterpret_cast<const uint4*>(from + i);
        unpack<Type>(vector, values + i);
      }
      return;
    }
  }
#pragma unroll
  for (unsigned i = 0; i < Count; ++i) values[i] = widen<Type>(from[i]);
}

template <DType Type, unsigned Count>
__device__ __forceinline__ void store(void* data, std::uint64_t index, bool vectors,
                                      const float (&values)[Count]) {
  using Bits = typename Format<Type>::Bits;
  auto* to = static_cast<Bits*>(data) + index;
  if constexpr (Count > 1) {
    if (vectors) {
#pragma unroll
      for (unsigned i = 0; i < Count; i += vector_values<Type>) {
        __stwb(reinterpret_cast<uint4*>(to + i), pack<Type>(values + i));
      }
      return;
    }
  }
#pragma unroll
  for (unsigned i = 0; i < Count; ++i) to[i] = static_cast<Bits>(narrow<Type>(values[i]));
}

// The largest magnitude, or a NaN if there is one.
template <unsigned Count>
__device__ __forceinline__ float max_magnitude(const float (&values)[Count]) {
  std::uint32_t max = 0;
#pragma unroll
  for (unsigned i = 0; i < Count; ++i) {
    max = greater(max, __float_as_uint(values[i]) & Format<DType::fp32>::magnitude);
  }
  return __uint_as_float(max);
}

// Adds finite values, whose largest magnitude is `max`. There is one fp64 addition for all of them,
// which even a card with weak fp64 keeps up with.
template <unsigned Count>
__device__ __forceinline__ void add_finite(Tally& tally, const float (&values)[Count], float max) {
  const auto squares = [&](float shift) {
    float sum = 0;
#pragma unroll
    for (unsigned i = 0; i < Count; ++i) sum = __fmaf_rn(values[i] * shift, values[i] * shift, sum);
    return static_cast<double>(sum);
  };
  if (squares_fit_fp32(max)) {
    tally.sum_squares += squares(1);
  } else {
    const Shift shift = shift_towards_one(max);
    tally.sum_squares = fma(squares(shift.factor), shift.undo_squared, tally.sum_squares);
  }
  tally.max_abs = greater(tally.max_abs, max);
}

// Adds values to the census. A result above `limit`, or NaN, marks an offender. A thread meets its
// values in order, so the first offender that it meets is its first.
template <unsigned Count>
__device__ __forceinline__ void count(Tally& tally, const float (&values)[Count],
                                      const float (&results)[Count], float max_result, float limit,
                                      const Place& place) {
  if (max_result <= limit) {
    add_finite(tally, values, max_magnitude(values));
    return;
  }
  float finite[Count];
  unsigned offenders = 0;  // One bit a value, as in the next three.
  unsigned infinite = 0;
  unsigned negative = 0;
  unsigned nan = 0;
#pragma unroll
  for (unsigned i = 0; i < Count; ++i) {
    const float abs = fabsf(values[i]);
    finite[i] = abs < INFINITY ? abs : 0;
    if (!(fabsf(results[i]) <= limit)) offenders |= 1U << i;
    if (abs == INFINITY) infinite |= 1U << i;
    if (values[i] < 0) negative |= 1U << i;
    if (!(abs <= INFINITY)) nan |= 1U << i;
  }
  add_finite(tally, finite, max_magnitude(finite));
  tally.positive_inf += __popc(infinite & ~negative);
  tally.negative_inf += __popc(infinite & negative);
  tally.nan += __popc(nan);
  tally.overflowing += __popc(offenders & ~infinite & ~nan);
  if (tally.first_tensor == Place{}.tensor) {
    tally.first_tensor = place.tensor;
    tally.first_index = place.index + __ffs(offenders) - 1;
  }
}

// Runs the pass on `Count` neighbouring values, which the caller has loaded from `index`.
template <Pass Kind, DType Type, unsigned Count>
__device__ __forceinline__ void process(Tally& tally, const Segment& segment, std::uint64_t index,
                                        const float (&values)[Count], float multiplier) {
  const bool in_place =
      Kind == Pass::write_back || (!reads_masters(Kind) && segment.master == nullptr);
  // A master need not share the alignment of its source.
  const bool master_aligned =
      (reinterpret_cast<std::uintptr_t>(segment.master) + (index * sizeof(float))) % 16 == 0;

  float results[Count];
  if constexpr (reads_masters(Kind)) {
    load<DType::fp32>(segment.master, index, master_aligned, results);
  }
  bool writes = Kind != Pass::census && Kind != Pass::refresh;
#pragma unroll
  for (unsigned i = 0; i < Count; ++i) {
    if constexpr (Kind == Pass::refresh) {
      if (widen<Type>(narrow<Type>(results[i])) != values[i]) {
        results[i] = values[i];
        writes = true;
      }
    } else if constexpr (Kind != Pass::write_back) {
      // These intrinsics are never fused into one rounding.
      const float product = __fmul_rn(values[i], multiplier);
      results[i] = Kind == Pass::accumulate ? __fadd_rn(product, results[i]) : product;
    }
  }

  if constexpr (takes_census(Kind)) {
    const float max_result = Kind == Pass::accumulate
                                 ? max_magnitude(results)
                                 : fabsf(__fmul_rn(max_magnitude(values), multiplier));
    count(tally, values, results, max_result, rounding_limit(in_place ? Type : DType::fp32),
          {0, segment.tensor, index});
  }
  if (!writes) return;
  if (in_place) {
    store<Type>(segment.data, index, true, results);
  } else {
    store<DType::fp32>(segment.master, index, master_aligned, results);
  }
}

}  // namespace scalekeeper::cuda
// NOLINTEND(*-c-arrays)
