// The reference itself, against values worked out by hand and against the formats' definitions.
#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "kernels/scalar.hpp"
#include "scalekeeper/kernels.hpp"

namespace scalekeeper {
namespace {

TEST(Reference, WidensEveryFp16PatternAsTheFormatDefinesIt) {
  for (int bits = 0; bits < 0x7c00; ++bits) {
    const int exponent = bits >> 10;
    const double value =
        std::ldexp((bits & 0x3ff) + (exponent > 0 ? 1024 : 0), std::max(exponent, 1) - 25);
    ASSERT_EQ(scalar::widen(DType::fp16, bits), value);
    ASSERT_EQ(scalar::widen(DType::fp16, bits | 0x8000), -value);
  }
}

TEST(Reference, RoundsToTheNearestNeighbourAndTiesToEven) {
  for (const DType dtype : {DType::fp16, DType::bf16}) {
    for (std::uint32_t low = 0; low + 1 < scalar::narrow(dtype, INFINITY); ++low) {
      const auto middle = static_cast<float>(
          (double{scalar::widen(dtype, low)} + scalar::widen(dtype, low + 1)) / 2);
      ASSERT_EQ(scalar::narrow(dtype, std::nextafter(middle, 0.0F)), low);
      ASSERT_EQ(scalar::narrow(dtype, middle), low + (low % 2));
      ASSERT_EQ(scalar::narrow(dtype, std::nextafter(middle, INFINITY)), low + 1);
    }
  }
}

TEST(Reference, CountsMeasuresAndWrites) {
  std::array<float, 5> wide{3, -4, NAN, INFINITY, -INFINITY};
  std::array<std::uint16_t, 2> half{0x4a00, 0x7bff};  // 12 and 65504.
  const std::array<Tensor, 2> tensors{
      {{half.data(), 2, DType::fp16}, {wide.data(), 5, DType::fp32}}};
  EXPECT_EQ(reference::run(Pass::unscale, tensors, 2),
            (Census{1, 1, 1, 1, 9 + 16 + 144 + (65504.0 * 65504), 65504, {0, 0, 1}}));
  EXPECT_EQ(half, (std::array<std::uint16_t, 2>{0x4e00, 0x7c00}));
  EXPECT_EQ(wide[1], -8);
}

TEST(Reference, OverwritesOrAccumulatesInMasters) {
  std::uint16_t largest = 0x7bff;
  float master = 7;
  const Tensor tensor{&largest, 1, DType::fp16, "w", &master};
  EXPECT_EQ(reference::run(Pass::accumulate, {&tensor, 1}, 2).offenders(), 0U);
  EXPECT_EQ(master, 131015);
  reference::run(Pass::unscale, {&tensor, 1}, 0.5F);
  EXPECT_EQ(master, 32752);
  EXPECT_EQ(largest, 0x7bff);
}

}  // namespace
}  // namespace scalekeeper
