// Runs a slice block by block, and picks the instruction set. Highway compiles this file once for
// each target.
#include "kernels/cpu/slice.hpp"

#include <array>
#include <cmath>
#include <cstring>

#include "kernels/format.hpp"
#include "kernels/scalar.hpp"
#include "scalekeeper/kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/slice.cpp"
#include <hwy/foreach_target.h>  // Must come before highway.h.

#include <hwy/highway.h>

#include "kernels/cpu/loops-inl.hpp"
#include "kernels/cpu/weights-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace scalekeeper::cpu::HWY_NAMESPACE {

#if HWY_TARGET == HWY_SCALAR

Census run_slice(const Slice& slice) {
  Census census;
  slice.for_each_part([&](const Tensor& part, Place place) {
    Census found = reference::run(slice.pass, {&part, 1}, slice.multiplier);
    if (found.first.known()) found.first = {0, place.tensor, place.index + found.first.index};
    census = merge(census, found);
  });
  return census;
}

#else

template <DType Type>
using Value = std::conditional_t<Type == DType::fp32, float, std::uint16_t>;

class SliceRunner {
 public:
  explicit SliceRunner(const Task& task)
      : pass_(task.pass),
        multiplier_(task.multiplier),
        bypasses_cache_(task.bypasses_cache),
        checksums_(task.checksums) {}

  template <DType Type>
  void run_part(const Tensor& part, Place place) {
    const auto at = [&](std::size_t index) { return Place{0, place.tensor, place.index + index}; };
    const void* destination = pass_ == Pass::write_back ? part.data : part.master;
    streaming_ = bypasses_cache_ && reinterpret_cast<std::uintptr_t>(destination) % 64 == 0;
    const std::size_t whole = part.count - (part.count % step_values);
    for (std::size_t i = 0; i < whole; i += block_values)
      run_block<Type>(Slice::part_of(part, i, std::min(block_values, whole - i)), at(i));
    if (whole < part.count)
      run_tail<Type>(Slice::part_of(part, whole, part.count - whole), at(whole));
  }

  [[nodiscard]] const Census& census() const { return census_; }

 private:
  // The tail runs through the same loops in a copy padded with zeros, which count for nothing.
  template <DType Type>
  void run_tail(const Tensor& tail, const Place& place) {
    std::array<Value<Type>, step_values> values{};
    std::array<float, step_values> master{};
    const bool in_place = tail.master == nullptr;
    streaming_ = false;
    std::memcpy(values.data(), tail.data, tail.count * size_of(Type));
    if (reads_masters(pass_)) std::copy_n(tail.master, tail.count, master.begin());
    run_block<Type>({values.data(), step_values, Type, {}, in_place ? nullptr : master.data()},
                    place, /*is_tail=*/true);
    if (pass_ == Pass::census) return;
    if (in_place || pass_ == Pass::write_back) {
      std::memcpy(tail.data, values.data(), tail.count * size_of(Type));
    } else {
      std::copy_n(master.begin(), tail.count, tail.master);
    }
  }

  template <DType Type>
  void run_block(const Block& block, const Place& place, bool is_tail = false) {
    if (takes_census(pass_)) {
      Census found = measure<Type>(block);
      const float limit = rounding_limit(block.master != nullptr ? DType::fp32 : Type);
      if (pass_ == Pass::accumulate) {
        found.overflowing = write<Type, DType::fp32, true>(block, block.master, multiplier_);
      } else if (std::abs(found.max_abs * multiplier_) > limit) {
        found.overflowing = count_overflowing<Type>(block, multiplier_, limit);
      }
      if (found.offenders() > 0 && !census_.first.known()) {
        found.first = {0, place.tensor, place.index + first_offender<Type>(block, limit)};
      }
      census_ = merge(census_, found);
    }
    if (pass_ == Pass::census || pass_ == Pass::accumulate) return;
    if (reads_masters(pass_)) {
      run_weights<Type>(block, checksums_ != nullptr && !is_tail
                                   ? &checksums_->at(place.tensor, place.index)
                                   : nullptr);
    } else if (block.master != nullptr && streaming_) {
      write<Type, DType::fp32, false, true>(block, block.master, multiplier_);
    } else if (block.master != nullptr) {
      write<Type, DType::fp32, false>(block, block.master, multiplier_);
    } else {
      write<Type, Type, false>(block, block.data, multiplier_);
    }
  }

  template <DType Type>
  void run_weights(const Block& block, Checksum* checksum) {
    if (pass_ == Pass::refresh) {
      if (checksum == nullptr || *checksum != checksum_of<Type>(block)) refresh<Type>(block);
      return;
    }
    const Checksum written =
        streaming_ ? write_back<Type, true>(block) : write_back<Type, false>(block);
    if (checksum != nullptr) *checksum = written;
  }

  // Inf and NaN come in crowds, so after a block that had some, the next is counted at once.
  template <DType Type>
  Census measure(const Block& block) {
    Census found;
    if (!counting_) found = scan<Type, false>(block);
    if (counting_ || !std::isfinite(found.max_abs)) found = scan<Type, true>(block);
    counting_ = found.offenders() > 0;
    if (!squares_fit_fp32(found.max_abs)) {
      found.sum_squares = sum_extreme_squares<Type>(block, found.max_abs);
    }
    return found;
  }

  // The block has an offender, and its own values are not yet overwritten.
  template <DType Type>
  [[nodiscard]] std::size_t first_offender(const Block& block, float limit) const {
    for (std::size_t i = 0; i < block.count; i += hn::Lanes(Floats())) {
      const FloatVec result = pass_ == Pass::accumulate ? load_floats<DType::fp32>(block.master, i)
                                                        : hn::Mul(load_floats<Type>(block.data, i),
                                                                  hn::Set(Floats(), multiplier_));
      const auto fine = hn::Le(hn::Abs(result), hn::Set(Floats(), limit));
      if (!hn::AllTrue(Floats(), fine)) return i + hn::FindFirstTrue(Floats(), hn::Not(fine));
    }
    return block.count;
  }

  Pass pass_;
  float multiplier_;
  bool bypasses_cache_;
  Checksums* checksums_;
  bool streaming_ = false;
  bool counting_ = false;
  Census census_;
};

Census run_slice(const Slice& slice) {
  SliceRunner runner(slice);
  slice.for_each_part([&](const Tensor& part, Place place) {
    with_type(part.dtype, [&]<DType Type>() { runner.run_part<Type>(part, place); });
  });
  if (slice.bypasses_cache) hwy::FlushStream();
  return runner.census();
}

#endif

}  // namespace scalekeeper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace scalekeeper::cpu {

HWY_EXPORT(run_slice);

Census run_slice(const Slice& slice) { return HWY_DYNAMIC_DISPATCH(run_slice)(slice); }

}  // namespace scalekeeper::cpu
#endif
