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

// Adds values to the census. A result above `limit`, or NaN, marks an offender. A thread meets its
// values in order, so the first offender that it meets is its first.
template <unsigned Count>
__device__ __forceinline__ void count(Census& census, const float (&values)[Count],
                                      const float (&results)[Count], float max_result, float limit,
                                      const Place& place) {
  const float max = max_magnitude(values);
  if (max_result <= limit && squares_fit_fp32(max)) {
    // The usual case has one fp64 addition for 16 bytes, which even a consumer card keeps up with.
    float squares = 0;
#pragma unroll
    for (unsigned i = 0; i < Count; ++i) squares = __fmaf_rn(values[i], values[i], squares);
    census.sum_squares += squares;
    census.max_abs = greater(census.max_abs, max);
    return;
  }
#pragma unroll
  for (unsigned i = 0; i < Count; ++i) {
    const float abs = fabsf(values[i]);
    const bool offends = !(fabsf(results[i]) <= limit);
    if (abs <= rounding_limit(DType::fp32)) {
      census.overflowing += offends ? 1 : 0;
      census.sum_squares += static_cast<double>(abs) * abs;
      census.max_abs = greater(census.max_abs, abs);
    } else if (values[i] > 0) {
      ++census.positive_inf;
    } else if (values[i] < 0) {
      ++census.negative_inf;
    } else {
      ++census.nan;
    }
    if (offends && !census.first.known()) census.first = {0, place.tensor, place.index + i};
  }
}

// Runs the pass on `Count` neighbouring values, which the caller has loaded from `index`.
template <Pass Kind, DType Type, unsigned Count>
__device__ __forceinline__ void process(Census& census, const Segment& segment, std::uint64_t index,
                                        const float (&values)[Count], float multiplier) {
  const bool in_place = !reads_masters(Kind) && segment.master == nullptr;
  // A master need not share the alignment of its source.
  const bool master_aligned =
      (reinterpret_cast<std::uintptr_t>(segment.master) + (index * sizeof(float))) % 16 == 0;

  float results[Count];
  if constexpr (reads_masters(Kind)) {
    load<DType::fp32>(segment.master, index, master_aligned, results);
  }
#pragma unroll
  for (unsigned i = 0; i < Count; ++i) {
    if constexpr (Kind == Pass::refresh) {
      if (widen<Type>(narrow<Type>(results[i])) != values[i]) results[i] = values[i];
    } else {
      // These intrinsics are never fused into one rounding.
      const float product = __fmul_rn(values[i], multiplier);
      results[i] = Kind == Pass::accumulate ? __fadd_rn(product, results[i]) : product;
    }
  }

  if constexpr (takes_census(Kind)) {
    const float max_result = Kind == Pass::accumulate
                                 ? max_magnitude(results)
                                 : fabsf(__fmul_rn(max_magnitude(values), multiplier));
    count(census, values, results, max_result, rounding_limit(in_place ? Type : DType::fp32),
          {0, segment.tensor, index});
  }
  if constexpr (Kind != Pass::census) {
    if (in_place) {
      store<Type>(segment.data, index, true, results);
    } else {
      store<DType::fp32>(segment.master, index, master_aligned, results);
    }
  }
}

}  // namespace scalekeeper::cuda
// NOLINTEND(*-c-arrays)
