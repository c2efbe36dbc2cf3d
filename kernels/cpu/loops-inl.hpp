// The SIMD loops over one block, compiled once for each Highway target.
#if defined(SCALEKEEPER_LOOPS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef SCALEKEEPER_LOOPS_INL
#undef SCALEKEEPER_LOOPS_INL
#else
#define SCALEKEEPER_LOOPS_INL
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <cmath>
#include <cstdint>

#include "kernels/cpu/convert-inl.hpp"
#include "kernels/cpu/slice.hpp"
#include "kernels/scalar.hpp"

HWY_BEFORE_NAMESPACE();
namespace scalekeeper::cpu::HWY_NAMESPACE {
#if HWY_TARGET != HWY_SCALAR

// Far enough ahead to hide the latency of memory. Half of it was a few percent slower.
inline constexpr std::size_t prefetch_bytes = 4096;

// Asks for the cache lines of one step, `distance` bytes ahead. A prefetch never faults, and the
// address is computed as an integer because it may lie outside the buffer.
template <DType Type>
HWY_INLINE void prefetch_step(const void* data, std::size_t index, std::size_t distance) {
  const auto start = reinterpret_cast<std::uintptr_t>(data) + (index * size_of(Type)) + distance;
  for (std::size_t line = 0; line < step_values * size_of(Type); line += 64) {
    hwy::Prefetch(reinterpret_cast<const char*>(start + line));  // NOLINT(*-no-int-to-ptr)
  }
}

// Adds the squares of a full vector of raw magnitudes to two sums, in no particular order.
template <DType Type, class Raw>
HWY_INLINE void add_squares(Raw abs, FloatVec& first, FloatVec& second) {
  if constexpr (Type == DType::fp32) {
    const FloatVec value = hn::BitCast(Floats(), abs);
    first = hn::MulAdd(value, value, first);
  } else {
    FloatVec a;
    FloatVec b;
    if constexpr (Type == DType::fp16) {
      const auto bits = hn::BitCast(hn::Twice<Halves>(), abs);
      a = widen_fp16(hn::LowerHalf(Halves(), bits));
      b = widen_fp16(hn::UpperHalf(Halves(), bits));
    } else {
      const WordVec pairs = hn::BitCast(Words(), abs);
      a = hn::BitCast(Floats(), hn::ShiftLeft<16>(pairs));
      b = hn::BitCast(Floats(), hn::And(pairs, hn::Set(Words(), ~0xffff)));
    }
    first = hn::MulAdd(a, a, first);
    second = hn::MulAdd(b, b, second);
  }
}

// Fills in the maximum and the fp32 sum of squares, classifying on the raw bits.
// With `Counting` it also counts Inf and NaN and leaves them out. Without, it is quicker, and a
// `max_abs` that is not finite says that the block needs counting.
template <DType Type, bool Counting>
HWY_INLINE Census scan(const Block& block) {
  using F = Format<Type>;
  using Lane = std::make_signed_t<typename F::Bits>;
  const hn::Repartition<Lane, Floats> d;
  const auto inf = hn::Set(d, static_cast<Lane>(F::inf));
  auto max = hn::Zero(d);
  auto finites = hn::Zero(d);  // The counters go down, as a true mask is -1.
  auto positives = hn::Zero(d);
  auto negatives = hn::Zero(d);
  FloatVec sum0 = hn::Zero(Floats());
  FloatVec sum1 = sum0;
  FloatVec sum2 = sum0;
  FloatVec sum3 = sum0;

  const auto take = [&](std::size_t i, FloatVec& first, FloatVec& second) HWY_ATTR {
    const auto* from = static_cast<const hwy::MakeUnsigned<Lane>*>(block.data) + i;
    const auto raw = hn::BitCast(d, hn::LoadU(hn::RebindToUnsigned<decltype(d)>(), from));
    auto abs = hn::And(raw, hn::Set(d, static_cast<Lane>(F::magnitude)));
    if constexpr (Counting) {
      const auto finite = hn::VecFromMask(d, hn::Lt(abs, inf));
      const auto negative_inf = hn::Set(d, static_cast<Lane>(F::sign | F::inf));
      finites = hn::Add(finites, finite);
      positives = hn::Add(positives, hn::VecFromMask(d, hn::Eq(raw, inf)));
      negatives = hn::Add(negatives, hn::VecFromMask(d, hn::Eq(raw, negative_inf)));
      abs = hn::And(abs, finite);
    }
    max = hn::Max(max, abs);
    add_squares<Type>(abs, first, second);
  };
  const std::size_t lanes = hn::Lanes(d);
  for (std::size_t step = 0; step < block.count; step += step_values) {
    prefetch_step<Type>(block.data, step, prefetch_bytes);
    for (std::size_t i = 0; i < step_values; i += 4 * hn::Lanes(Floats())) {
      take(step + i, sum0, sum1);
      take(step + i + lanes, sum2, sum3);
      if constexpr (Type == DType::fp32) {
        take(step + i + (2 * lanes), sum1, sum0);
        take(step + i + (3 * lanes), sum3, sum2);
      }
    }
  }

  Census census;
  const FloatVec sum = hn::Add(hn::Add(sum0, sum1), hn::Add(sum2, sum3));
  census.sum_squares = hn::GetLane(hn::SumOfLanes(Floats(), sum));
  census.max_abs = scalar::widen(Type, hn::GetLane(hn::MaxOfLanes(d, max)));
  if constexpr (Counting) {
    census.positive_inf = -hn::GetLane(hn::SumOfLanes(d, positives));
    census.negative_inf = -hn::GetLane(hn::SumOfLanes(d, negatives));
    const std::size_t finite = -hn::GetLane(hn::SumOfLanes(d, finites));
    census.nan = block.count - finite - census.positive_inf - census.negative_inf;
  }
  return census;
}

// The sum of squares of a block whose squares do not fit fp32.
template <DType Type>
double sum_extreme_squares(const Block& block, float max_abs) {
  const Shift shift = shift_towards_one(max_abs);
  double sum = 0;
  for (std::size_t step = 0; step < block.count; step += step_values) {
    FloatVec squares = hn::Zero(Floats());
    for (std::size_t i = step; i < step + step_values; i += hn::Lanes(Floats())) {
      const FloatVec value = load_floats<Type>(block.data, i);
      const FloatVec shifted =
          hn::Mul(hn::IfThenElseZero(hn::IsFinite(value), value), hn::Set(Floats(), shift.factor));
      squares = hn::MulAdd(shifted, shifted, squares);
    }
    sum += hn::GetLane(hn::SumOfLanes(Floats(), squares));
  }
  return sum * shift.undo_squared;
}

// Counts the finite values whose product is above `limit` in magnitude.
template <DType Type>
std::uint64_t count_overflowing(const Block& block, float multiplier, float limit) {
  std::uint64_t count = 0;
  for (std::size_t i = 0; i < block.count; i += hn::Lanes(Floats())) {
    const FloatVec value = load_floats<Type>(block.data, i);
    const FloatVec product = hn::Abs(hn::Mul(value, hn::Set(Floats(), multiplier)));
    const auto above = hn::Gt(product, hn::Set(Floats(), limit));
    count += hn::CountTrue(Floats(), hn::And(hn::IsFinite(value), above));
  }
  return count;
}

// Writes the products to `destination`, which is of type `To`. With `Adding` it adds them, and
// returns how many finite values left a sum that is not. Meanwhile the next block is fetched.
template <DType Type, DType To, bool Adding, bool Streaming = false>
HWY_INLINE std::uint64_t write(const Block block, void* destination, float multiplier) {
  const void* source = block.data;
  WordVec overflows = hn::Zero(Words());
  for (std::size_t step = 0; step < block.count; step += step_values) {
    prefetch_step<Type>(source, step, block_values * size_of(Type));
    if constexpr ((To != Type || Adding) && !Streaming)
      prefetch_step<To>(destination, step, prefetch_bytes);
    for (std::size_t i = 0; i < step_values; i += hn::Lanes(Floats())) {
      const FloatVec value = load_floats<Type>(source, step + i);
      FloatVec result = hn::Mul(value, hn::Set(Floats(), multiplier));
      if constexpr (Adding) {
        result = hn::Add(result, load_floats<To>(destination, step + i));
        const auto overflowed = hn::AndNot(hn::IsFinite(result), hn::IsFinite(value));
        overflows =
            hn::Sub(overflows, hn::VecFromMask(Words(), hn::RebindMask(Words(), overflowed)));
      }
      store_floats<To, Streaming>(result, destination, step + i);
    }
  }
  return Adding ? hn::GetLane(hn::SumOfLanes(Words(), overflows)) : 0;
}

#endif
}  // namespace scalekeeper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
