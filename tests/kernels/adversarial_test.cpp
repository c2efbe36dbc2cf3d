// Every back end against the reference, on the inputs most likely to break it.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "kernels/scalar.hpp"
#include "tests/kernels/on_backend.hpp"

namespace scalekeeper::properties {
namespace {

constexpr std::array dtypes{DType::fp16, DType::bf16, DType::fp32};
constexpr std::array passes{Pass::census,     Pass::multiply, Pass::unscale,
                            Pass::accumulate, Pass::refresh,  Pass::write_back};

TensorCase filled(DType dtype, std::size_t count, float magnitude = 1) {
  TensorCase tensor{dtype, std::vector<std::uint32_t>(count)};
  for (std::size_t i = 0; i < std::min<std::size_t>(count, 23); ++i) {
    tensor.bits[i] = scalar::narrow(dtype, (static_cast<float>(i) - 11.3F) / 12 * magnitude);
  }
  for (std::size_t i = 23; i < count; ++i) tensor.bits[i] = tensor.bits[i - 23];
  return tensor;
}

// +Inf, -Inf, a quiet NaN, a signalling one, and a negative one with every bit set.
std::array<std::uint32_t, 5> specials(DType dtype) {
  const std::uint32_t inf = scalar::narrow(dtype, INFINITY);
  return {inf, scalar::narrow(dtype, -INFINITY), scalar::narrow(dtype, NAN), inf + 1,
          dtype == DType::fp32 ? 0xffffffff : 0xffff};
}

class Adversarial : public OnBackend {
 protected:
  static std::string differs(Pass pass, float multiplier, std::vector<TensorCase> tensors) {
    for (TensorCase& tensor : tensors) {
      if (reads_masters(pass) && !tensor.master) tensor.master = 0.25F;
    }
    return difference_from_reference(GetParam(), {pass, multiplier, std::move(tensors)});
  }

  // Every pass, in place and into masters.
  static void expect_all_passes_agree(float multiplier, std::vector<TensorCase> tensors) {
    for (const Pass pass : passes) {
      EXPECT_EQ(differs(pass, multiplier, tensors), "")
          << "pass " << static_cast<int>(pass) << " times " << multiplier;
    }
    for (TensorCase& tensor : tensors) tensor.master = NAN;
    for (const Pass pass : {Pass::multiply, Pass::unscale}) {
      EXPECT_EQ(differs(pass, multiplier, tensors), "") << "into masters, times " << multiplier;
    }
  }

  // The special value and the pass change from one call to the next, so all pairs come up.
  void expect_offender_found(TensorCase tensor, std::size_t position) {
    tensor.bits[position] = specials(tensor.dtype)[turn_ % 5];
    const Pass pass = std::array{Pass::census, Pass::unscale, Pass::accumulate}[turn_++ % 3];
    ASSERT_EQ(differs(pass, 0.5F, {filled(DType::fp32, 3), tensor}), "")
        << "at " << position << " of " << tensor.bits.size() << ", skew " << tensor.skew;
  }

 private:
  std::size_t turn_ = 0;
};

TEST_P(Adversarial, EverySixteenBitPattern) {
  for (const DType dtype : {DType::fp16, DType::bf16}) {
    TensorCase tensor{dtype, std::vector<std::uint32_t>(65536)};
    std::iota(tensor.bits.begin(), tensor.bits.end(), 0U);
    for (const float multiplier : {1.0F, 0x1p-16F, 0x1p9F, 0.3F, -1.0009765625F, 0.0F}) {
      expect_all_passes_agree(multiplier, {tensor});
    }
  }
}

TEST_P(Adversarial, OneOffenderAtEveryPositionOfAShortTensor) {
  for (const DType dtype : dtypes) {
    TensorCase tensor = filled(dtype, 275);
    for (std::size_t position = 0; position < tensor.bits.size(); ++position) {
      tensor.skew = position / 37;
      expect_offender_found(tensor, position);
    }
  }
}

// The edges of a warp's loads, a CUDA chunk, a CPU block, a CUDA block's chunks and a CPU slice.
TEST_P(Adversarial, OneOffenderAtEveryPositionAroundEachEdge) {
  for (const DType dtype : dtypes) {
    for (const std::size_t edge : {128, 256, 1024, 2048, 4096, 8192, 32768}) {
      TensorCase tensor = filled(dtype, edge + 77);
      for (const std::size_t skew : {0, 3}) {
        tensor.skew = skew;
        const std::size_t reach = edge <= 8192 ? 9 : 2;
        for (std::size_t position = edge - reach; position < edge + reach; ++position) {
          expect_offender_found(tensor, position);
        }
        expect_offender_found(tensor, tensor.bits.size() - 1);
      }
    }
  }
}

TEST_P(Adversarial, TheFirstOfTwoOffendersIsFoundInWhateverOrderTheyAreRead) {
  TensorCase tensor = filled(DType::fp16, 20'000);
  for (const std::size_t later : {4096, 8200, 12'288, 19'999}) {
    tensor.bits[later] = specials(DType::fp16)[0];
    for (const std::size_t earlier : {700, 4095}) expect_offender_found(tensor, earlier);
  }
}

TEST_P(Adversarial, RefreshKeepsAMasterOnlyBesideTheValueThatItRoundsTo) {
  for (const DType dtype : {DType::fp16, DType::bf16}) {
    TensorCase tensor{dtype, std::vector<std::uint32_t>(65536)};
    std::iota(tensor.bits.begin(), tensor.bits.end(), 0U);
    for (const float master : {0.1F, -1e-9F, 65520.0F, std::bit_cast<float>(0x7fffffff)}) {
      tensor.master = master;
      EXPECT_EQ(differs(Pass::refresh, 1, {tensor}), "") << master;
    }
  }
}

TEST_P(Adversarial, EveryShortLengthAndAlignmentLeavesItsSurroundingsAlone) {
  for (const DType dtype : dtypes) {
    std::vector<TensorCase> tensors;
    for (std::size_t count = 0; count < 72; ++count) {
      for (std::size_t skew = 0; skew < 8; skew += count < 20 ? 1 : 3) {
        TensorCase& tensor = tensors.emplace_back(filled(dtype, count));
        tensor.skew = skew;
        tensor.master_skew = count % 5;
      }
    }
    expect_all_passes_agree(0.125F, tensors);
  }
}

TEST_P(Adversarial, EveryLengthAndAlignmentAroundACudaChunk) {
  for (const DType dtype : dtypes) {
    std::vector<TensorCase> tensors;
    for (std::size_t count = 1016; count < 1041; ++count) {
      for (std::size_t skew = 0; skew < 8; ++skew)
        tensors.emplace_back(filled(dtype, count)).skew = skew;
    }
    EXPECT_EQ(differs(Pass::unscale, 0.5F, tensors), "");
  }
}

TEST_P(Adversarial, WriteBackRoundsEveryKindOfMaster) {
  for (const DType dtype : dtypes) {
    TensorCase tensor = filled(dtype, 300);
    // Ties both ways, the edges of fp16, and NaNs whose low bits would carry if they were rounded.
    for (const float master :
         {1 + 0x1p-11F, 1 + 0x3p-11F, 1 + 0x1p-8F, 1 + 0x3p-8F, -0x1p-25F, 0x3p-25F, 65519.9F,
          65520.0F, std::bit_cast<float>(0x7fffffff), std::bit_cast<float>(0x7f800001)}) {
      tensor.master = master;
      EXPECT_EQ(differs(Pass::write_back, 1, {tensor}), "") << master;
    }
  }
}

TEST_P(Adversarial, InfinitiesOfBothSignsDoNotCancel) {
  for (const DType dtype : dtypes) {
    TensorCase tensor = filled(dtype, 500);
    std::ranges::copy(specials(dtype), tensor.bits.begin() + 130);
    const Census census = run_case(GetParam(), {Pass::census, 1, {tensor}}).census;
    EXPECT_EQ(census.positive_inf, 1U);
    EXPECT_EQ(census.negative_inf, 1U);
    EXPECT_EQ(census.nan, 3U);
    EXPECT_EQ(census.first, (Place{0, 0, 130}));
    expect_all_passes_agree(0.5F, {tensor});
  }
}

TEST_P(Adversarial, NothingButOffendersAndThenNone) {
  for (const DType dtype : dtypes) {
    for (const std::uint32_t special : specials(dtype)) {
      TensorCase tensor = filled(dtype, 13000);
      std::fill_n(tensor.bits.begin(), 8200, special);
      EXPECT_EQ(differs(Pass::unscale, 0.5F, {tensor}), "");
    }
  }
}

TEST_P(Adversarial, SubnormalsAndNegativeZeroSurvive) {
  for (const DType dtype : dtypes) {
    TensorCase tensor{dtype, std::vector<std::uint32_t>(200)};
    std::iota(tensor.bits.begin(), tensor.bits.end(), 0U);
    for (std::size_t i = 0; i < 200; i += 2) tensor.bits[i] |= scalar::narrow(dtype, -0.0F);
    EXPECT_EQ(run_case(GetParam(), {Pass::unscale, 1, {tensor}}).buffers[0], tensor.bits);
    for (const float multiplier : {0.5F, 3.0F}) expect_all_passes_agree(multiplier, {tensor});
  }
}

TEST_P(Adversarial, FiniteValuesThatOverflowOnlyWhenUnscaled) {
  for (const DType dtype : dtypes) {
    TensorCase tensor = filled(dtype, 300);
    tensor.bits[77] = tensor.bits[299] =
        scalar::narrow(dtype, dtype == DType::fp16 ? -40000 : 3e38F);
    const Census census = run_case(GetParam(), {Pass::census, 2, {tensor}}).census;
    EXPECT_EQ(census.overflowing, 2U);
    EXPECT_EQ(census.first, (Place{0, 0, 77}));
    expect_all_passes_agree(2, {tensor});
  }
}

TEST_P(Adversarial, ProductsOnEitherSideOfTheRoundingLimit) {
  for (const auto& [dtype, value, limit] : {std::tuple{DType::fp16, 1.0F, 65520.0F},
                                            {DType::bf16, 1.0F, 0x1.ffp127F},
                                            {DType::fp32, 2.0F, 0x1p127F}}) {
    const TensorCase tensor{dtype, std::vector(70, scalar::narrow(dtype, value))};
    EXPECT_EQ(run_case(GetParam(), {Pass::census, limit, {tensor}}).census.overflowing, 70U);
    expect_all_passes_agree(limit, {tensor});
    expect_all_passes_agree(std::nextafter(limit, 0.0F), {tensor});
  }
}

TEST_P(Adversarial, ASumThatOverflowsItsMaster) {
  TensorCase tensor = filled(DType::bf16, 300, 3e38F);
  tensor.master = 3e38F;
  EXPECT_GT(run_case(GetParam(), {Pass::accumulate, 1, {tensor}}).census.overflowing, 0U);
  EXPECT_EQ(differs(Pass::accumulate, 1, {tensor}), "");
}

TEST_P(Adversarial, TheNormIsRightForHugeAndTinyGradients) {
  for (const DType dtype : {DType::bf16, DType::fp32}) {
    for (const float value : {1e30F, 1e-30F, 3e38F, 1e-39F, 1e19F, 1e-20F, 1.1F}) {
      const std::uint32_t bits = scalar::narrow(dtype, value);
      const double norm =
          run_case(GetParam(), {Pass::census, 1, {{dtype, std::vector(10000, bits)}}})
              .census.norm();
      EXPECT_NEAR(norm / scalar::widen(dtype, bits), 100, 1e-3) << value;
    }
    expect_all_passes_agree(1, {filled(dtype, 5000, 1e-30F), filled(dtype, 70, 1e30F)});
  }
}

TEST_P(Adversarial, TheNormHasTheSameBitsOnEveryRun) {
  const KernelCase input{Pass::census,
                         1,
                         {filled(DType::fp32, 70001, 1e-3F), filled(DType::fp16, 50000, 7),
                          filled(DType::bf16, 999, 0.1F)}};
  const Census first = run_case(GetParam(), input).census;
  for (int run = 0; run < 4; ++run) EXPECT_EQ(run_case(GetParam(), input).census, first);
}

TEST_P(Adversarial, TenThousandTinyTensors) {
  std::vector<TensorCase> tensors;
  for (std::size_t t = 0; t < 10000; ++t)
    tensors.emplace_back(filled(dtypes[t % 3], t % 7)).skew = t % 5;
  for (const std::size_t t : {9001, 7003}) tensors[t].bits.back() = specials(tensors[t].dtype)[2];
  EXPECT_EQ(differs(Pass::unscale, 0.5F, tensors), "");
}

TEST_P(Adversarial, NoTensorsAndEmptyTensors) {
  expect_all_passes_agree(2, {});
  expect_all_passes_agree(2, {filled(DType::fp16, 0), filled(DType::fp32, 0)});
}

}  // namespace

INSTANTIATE_TEST_SUITE_P(Kernels, Adversarial, testing::ValuesIn(backends_under_test()),
                         name_of_backend);

}  // namespace scalekeeper::properties
