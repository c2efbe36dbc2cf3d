// Vector conversions between fp32 and the 16-bit types, compiled once for each Highway target.
//
// Highway's own are not enough: it truncates to bf16, and without F16C it truncates to fp16 and
// widens Inf and NaN into finite numbers.
#if defined(SCALEKEEPER_CONVERT_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef SCALEKEEPER_CONVERT_INL
#undef SCALEKEEPER_CONVERT_INL
#else
#define SCALEKEEPER_CONVERT_INL
#endif

#include <hwy/highway.h>

#include "kernels/format.hpp"

HWY_BEFORE_NAMESPACE();
namespace scalekeeper::cpu::HWY_NAMESPACE {
#if HWY_TARGET != HWY_SCALAR

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, 16>;
using Words = hn::RebindToSigned<Floats>;
using Halves = hn::Rebind<std::uint16_t, Floats>;
using FloatVec = hn::Vec<Floats>;
using WordVec = hn::Vec<Words>;

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)

HWY_INLINE FloatVec widen_fp16(hn::Vec<Halves> bits) {
  return hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
}

HWY_INLINE hn::Vec<Halves> narrow_fp16(FloatVec value) {
  return hn::BitCast(Halves(), hn::DemoteTo(hn::Rebind<hwy::float16_t, Floats>(), value));
}

#else

inline constexpr int fp16_rebias = (127 - 15) << 23;

HWY_INLINE FloatVec widen_fp16(hn::Vec<Halves> bits) {
  const Words d;
  const WordVec wide = hn::PromoteTo(d, bits);
  const WordVec abs = hn::And(wide, hn::Set(d, 0x7fff));
  const WordVec normal = hn::Add(hn::ShiftLeft<13>(abs), hn::Set(d, fp16_rebias));
  const WordVec tiny =
      hn::BitCast(d, hn::Mul(hn::ConvertTo(Floats(), abs), hn::Set(Floats(), 0x1p-24F)));
  WordVec result = hn::IfThenElse(hn::Lt(abs, hn::Set(d, 0x0400)), tiny, normal);
  result =
      hn::Or(result, hn::IfThenElseZero(hn::Gt(abs, hn::Set(d, 0x7bff)), hn::Set(d, 0x7f800000)));
  return hn::BitCast(Floats(), hn::Or(result, hn::ShiftLeft<16>(hn::Xor(wide, abs))));
}

HWY_INLINE hn::Vec<Halves> narrow_fp16(FloatVec value) {
  const Words d;
  const WordVec bits = hn::BitCast(d, value);
  const WordVec abs = hn::And(bits, hn::Set(d, 0x7fffffff));
  // 65536 stands for everything larger: it rounds to the bits of Inf.
  const WordVec capped = hn::Min(abs, hn::Set(d, 0x47800000));
  const WordVec odd = hn::And(hn::ShiftRight<13>(capped), hn::Set(d, 1));
  const WordVec normal =
      hn::ShiftRight<13>(hn::Add(hn::Add(capped, odd), hn::Set(d, 0xfff - fp16_rebias)));
  // The last place of 0.5 is worth 2^-24, so this addition rounds a subnormal for us.
  const FloatVec half = hn::Set(Floats(), 0.5F);
  const WordVec tiny =
      hn::Sub(hn::BitCast(d, hn::Add(hn::BitCast(Floats(), capped), half)), hn::BitCast(d, half));
  WordVec result = hn::IfThenElse(hn::Lt(abs, hn::Set(d, 0x38800000)), tiny, normal);
  result = hn::IfThenElse(hn::Gt(abs, hn::Set(d, 0x7f800000)), hn::Set(d, 0x7e00), result);
  const WordVec sign = hn::And(hn::ShiftRight<16>(bits), hn::Set(d, 0x8000));
  return hn::DemoteTo(Halves(), hn::Or(result, sign));
}

#endif

// Rounds to nearest even. The low half of a NaN must be zero, as in a product of a bf16 value, or
// rounding could carry it into Inf or the sign.
HWY_INLINE hn::Vec<Halves> narrow_bf16(FloatVec value) {
  const hn::RebindToUnsigned<Floats> d;
  const auto bits = hn::BitCast(d, value);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(d, 1U));
  const auto rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, odd), hn::Set(d, 0x7fffU)));
  return hn::DemoteTo(Halves(), hn::BitCast(Words(), rounded));
}

template <DType Type>
HWY_INLINE FloatVec widen(hn::Vec<Halves> bits) {
  if constexpr (Type == DType::fp16) return widen_fp16(bits);
  return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Words(), bits)));
}

template <DType Type>
HWY_INLINE hn::Vec<Halves> narrow(FloatVec value) {
  return Type == DType::fp16 ? narrow_fp16(value) : narrow_bf16(value);
}

template <DType Type>
HWY_INLINE FloatVec load_floats(const void* data, std::size_t index) {
  if constexpr (Type == DType::fp32) {
    return hn::LoadU(Floats(), static_cast<const float*>(data) + index);
  } else {
    return widen<Type>(hn::LoadU(Halves(), static_cast<const std::uint16_t*>(data) + index));
  }
}

// A `Streaming` store bypasses the cache. It needs a full vector, at a multiple of its size.
template <bool Streaming, class Tag>
HWY_INLINE void store(hn::Vec<Tag> vector, Tag tag, hn::TFromD<Tag>* to) {
  if constexpr (Streaming) {
    hn::Stream(vector, tag, to);
  } else {
    hn::StoreU(vector, tag, to);
  }
}

template <DType Type, bool Streaming = false>
HWY_INLINE void store_floats(FloatVec value, void* data, std::size_t index) {
  if constexpr (Type == DType::fp32) {
    store<Streaming>(value, Floats(), static_cast<float*>(data) + index);
  } else {
    static_assert(!Streaming);
    hn::StoreU(narrow<Type>(value), Halves(), static_cast<std::uint16_t*>(data) + index);
  }
}

#endif
}  // namespace scalekeeper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
