// The SIMD loops between a block of weights and its masters, compiled once for each Highway target.
#if defined(SCALEKEEPER_WEIGHTS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef SCALEKEEPER_WEIGHTS_INL
#undef SCALEKEEPER_WEIGHTS_INL
#else
#define SCALEKEEPER_WEIGHTS_INL
#endif

#include <hwy/highway.h>

#include <cmath>
#include <cstdint>

#include "kernels/cpu/loops-inl.hpp"
#include "kernels/cpu/slice.hpp"

HWY_BEFORE_NAMESPACE();
namespace scalekeeper::cpu::HWY_NAMESPACE {
#if HWY_TARGET != HWY_SCALAR

// A full vector of weights, as their bits.
template <DType Type>
using Raw = hn::Repartition<typename Format<Type>::Bits, Floats>;

// The checksum of the vectors that `weights_at(index)` gives, after `prepare(index)` for each step.
// It is the universal hash NH, twice with shifted keys: the sum of (x0 + k0) * (x1 + k1) over pairs
// of 32-bit words. Two different blocks have the same sums for one in 2^64 of all keys.
// `prepare` must be always_inline, or GCC drops it for doing nothing but prefetch.
template <DType Type>
HWY_INLINE Checksum sum_vectors(const Block& block, const auto& prepare, const auto& weights_at) {
  const hn::RebindToUnsigned<Floats> d;
  const hn::Repartition<std::uint64_t, Floats> wide;
  const std::uint32_t* keys = checksum_keys().data();
  auto first = hn::Zero(wide);
  auto second = hn::Zero(wide);
  for (std::size_t step = 0; step < block.count; step += step_values) {
    prepare(step);
    for (std::size_t i = 0; i < step_values; i += hn::Lanes(Raw<Type>())) {
      const auto words = hn::BitCast(d, weights_at(step + i));
      const auto a = hn::Add(words, hn::LoadU(d, keys));
      const auto b = hn::Add(words, hn::LoadU(d, keys + second_key_shift));
      first = hn::Add(first, hn::MulEven(a, hn::Shuffle2301(a)));
      second = hn::Add(second, hn::MulEven(b, hn::Shuffle2301(b)));
      keys += hn::Lanes(d);
    }
  }
  return {hn::GetLane(hn::SumOfLanes(wide, first)), hn::GetLane(hn::SumOfLanes(wide, second))};
}

template <DType Type>
HWY_INLINE Checksum checksum_of(const Block block) {
  const auto* weights = static_cast<const typename Format<Type>::Bits*>(block.data);
  return sum_vectors<Type>(
      block,
      [&](std::size_t step) HWY_ATTR
      __attribute__((always_inline)) { prefetch_step<Type>(weights, step, prefetch_bytes); },
      [&](std::size_t index) HWY_ATTR { return hn::LoadU(Raw<Type>(), weights + index); });
}

template <DType Type>
HWY_INLINE hn::Vec<Raw<Type>> rounded_masters(const float* masters) {
  if constexpr (Type == DType::fp32) {
    return hn::BitCast(Raw<Type>(), hn::LoadU(Floats(), masters));
  } else {
    const auto half = [&](std::size_t offset) HWY_ATTR {
      const FloatVec master = hn::LoadU(Floats(), masters + offset);
      if constexpr (Type == DType::fp16) return narrow_fp16(master);
      return narrow_bf16(hn::IfThenElse(hn::IsNaN(master), hn::Set(Floats(), NAN), master));
    };
    return hn::Combine(Raw<Type>(), half(hn::Lanes(Floats())), half(0));
  }
}

// Returns the checksum of what it wrote.
template <DType Type, bool Streaming>
HWY_INLINE Checksum write_back(const Block block) {
  auto* weights = static_cast<typename Format<Type>::Bits*>(block.data);
  const auto prepare = [&](std::size_t step) HWY_ATTR __attribute__((always_inline)) {
    prefetch_step<DType::fp32>(block.master, step, prefetch_bytes);
    if constexpr (!Streaming) prefetch_step<Type>(weights, step, prefetch_bytes);
  };
  return sum_vectors<Type>(block, prepare, [&](std::size_t index) HWY_ATTR {
    const auto bits = rounded_masters<Type>(block.master + index);
    store<Streaming>(bits, Raw<Type>(), weights + index);
    return bits;
  });
}

// Writes only what has changed, which is usually nothing.
template <DType Type>
HWY_INLINE void refresh(const Block block) {
  for (std::size_t step = 0; step < block.count; step += step_values) {
    prefetch_step<Type>(block.data, step, prefetch_bytes);
    prefetch_step<DType::fp32>(block.master, step, prefetch_bytes);
    for (std::size_t i = step; i < step + step_values; i += hn::Lanes(Floats())) {
      const FloatVec value = load_floats<Type>(block.data, i);
      const FloatVec master = load_floats<DType::fp32>(block.master, i);
      const FloatVec rounded = Type == DType::fp32 ? master : widen<Type>(narrow<Type>(master));
      const auto kept = hn::AndNot(hn::IsNaN(master), hn::Eq(rounded, value));
      if (!hn::AllTrue(Floats(), kept))
        store_floats<DType::fp32>(hn::IfThenElse(kept, master, value), block.master, i);
    }
  }
}

#endif
}  // namespace scalekeeper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
