// What only the CPU back end has: threads, and its argument checks.
#include <gmock/gmock.h>
#include <omp.h>
#include <sanitizer/asan_interface.h>

#include <array>
#include <cmath>

#include "scalekeeper/kernels.hpp"
#include "tests/kernels/huge_buffer.hpp"
#include "tests/kernels/on_backend.hpp"

// LLVM's OpenMP runtime leaks a little when a team of threads grows.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" const char* __lsan_default_suppressions() { return "leak:libomp"; }

namespace scalekeeper {

std::vector<properties::Backend> properties::backends_under_test() { return cpu_backends(); }

namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Cpu, TheCensusHasTheSameBitsOnAnyNumberOfThreads) {
  std::vector<float> values(9'000'001);  // Enough for the most slices.
  // Magnitudes far apart, so that even sums in double precision depend on their order.
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] =
        std::ldexp(1 / static_cast<float>((i % 1009) + 1), -static_cast<int>(i / 20000 % 23));
  }
  values[8'999'999] = values[5'000'000] = NAN;
  const std::array<Tensor, 2> tensors{{{values.data(), 77}, {&values[77], values.size() - 77}}};
  const int usual = omp_get_max_threads();
  const Census first = cpu::census(tensors);
  for (const int threads : {1, 2, 3, 7}) {
    omp_set_num_threads(threads);
    EXPECT_EQ(cpu::census(tensors), first) << threads << " threads";
  }
  omp_set_num_threads(usual);
  EXPECT_EQ(properties::difference(first, reference::run(Pass::census, tensors, 1)), "");
}

TEST(Cpu, IndicesPastTwoToThe32) {
#if __has_feature(address_sanitizer)
  GTEST_SKIP() << "too slow under the sanitizers; the release build runs it";
#endif
  const HugeBuffer buffer;
  buffer.data()[HugeBuffer::aliased + 5] = 0x4200;  // 3
  buffer.data()[HugeBuffer::count - 1] = 0x7e00;
  const Tensor tensor{buffer.data(), HugeBuffer::count, DType::fp16};
  EXPECT_EQ(cpu::unscale({&tensor, 1}, 2),
            (Census{0, 0, 1, 0, 9, 3, {0, 0, HugeBuffer::count - 1}}));
  EXPECT_EQ(buffer.data()[HugeBuffer::aliased + 5], 0x4600);
}

TEST(Cpu, BadArgumentsAreNamedAndNothingIsWritten) {
  std::array<float, 2> values{1, 2};
  const auto refusal = [&](Pass pass, Tensor second, float multiplier, const char* words) {
    const std::array<Tensor, 2> tensors{
        {{values.data(), 1, DType::fp32, "fine", &values[1]}, second}};
    EXPECT_THAT([&] { cpu::run(pass, tensors, multiplier); },
                ThrowsMessage<std::invalid_argument>(HasSubstr(words)));
    EXPECT_EQ(values[1], 2);
  };
  std::array<float, 2> other{};
  refusal(Pass::unscale, {nullptr, 3, DType::fp16, "bias"}, 1,
          "tensor 1 (\"bias\") has values but a null");
  refusal(Pass::unscale, {reinterpret_cast<char*>(other.data()) + 2, 1}, 1, "not aligned");
  refusal(Pass::unscale, {other.data(), 1, DType::fp32, "", other.data()}, 1, "its own master");
  refusal(Pass::accumulate, {other.data(), 1}, 1, "has no master");
  refusal(Pass::unscale, {}, NAN, "multiplier is nan");
}

}  // namespace
}  // namespace scalekeeper
