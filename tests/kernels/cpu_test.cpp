// What only the CPU back end has: threads, and its argument checks.
#include <gmock/gmock.h>
#include <hwy/targets.h>
#include <omp.h>
#include <sanitizer/asan_interface.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <thread>
#include <utility>

#include "kernels/cpu/slice.hpp"
#include "kernels/scalar.hpp"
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

// Enough small tensors to be worth several threads.
class SmallTensors {
 public:
  explicit SmallTensors(std::size_t count) : values_(count * each, 1) {
    for (std::size_t t = 0; t < count; ++t) tensors_.push_back({&values_[t * each], each});
  }

  [[nodiscard]] bool each_value_is_run_once() {
    cpu::multiply(tensors_, 4);
    return cpu::unscale(tensors_, 0.25F).sum_squares == 16.0 * static_cast<double>(values_.size());
  }

 private:
  static constexpr std::size_t each = 32768;
  std::vector<float> values_;
  std::vector<Tensor> tensors_;
};

TEST(Cpu, SmallTensorsRunInAForkedChild) {
  const int usual = omp_get_max_threads();
  omp_set_num_threads(3);
#pragma omp parallel
  [[maybe_unused]] const volatile int started = omp_get_thread_num();
  for (const std::size_t count : {4, 10, 64}) {
    SmallTensors list(count);
    ASSERT_TRUE(list.each_value_is_run_once());
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);
      _exit(list.each_value_is_run_once() ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0) << count << " tensors";
  }
  omp_set_num_threads(usual);
}

TEST(Cpu, SeveralThreadsRunSmallTensorsAtOnce) {
  const auto caller = [](int threads) {
    omp_set_num_threads(threads);
    SmallTensors list(50);
    for (int turn = 0; turn < 20; ++turn) EXPECT_TRUE(list.each_value_is_run_once());
  };
  const std::jthread first(caller, 2);
  const std::jthread second(caller, 4);
}

// Only lists far larger than the cache do so, which is why this goes around cpu::run.
TEST(Cpu, ResultsThatBypassTheCacheAreTheSame) {
  for (const Pass pass : {Pass::unscale, Pass::write_back}) {
    properties::KernelCase input{pass, 0.5F, {}};
    for (const DType dtype : {DType::fp16, DType::bf16, DType::fp32}) {
      for (const std::size_t skew : {0, 8})
        input.tensors.push_back({dtype, std::vector(20'001, 0x3c01U), skew, 0.1F, skew});
    }
    const properties::Backend bypassing{
        "", [](Pass kind, Tensors tensors, float multiplier, auto /*memory*/) {
          return cpu::run_slice({{kind, tensors, multiplier, true}, {0, 0}, {tensors.size(), 0}});
        }};
    EXPECT_EQ(properties::difference_from_reference(bypassing, input), "");
  }
}

// Weights that were written back, in a list that has several slices and a tail.
class WrittenWeights : public testing::TestWithParam<std::int64_t> {
 protected:
  static constexpr float master = 1.0001F;  // It rounds to 1.

  WrittenWeights() {
    hwy::SetSupportedTargetsForTest(GetParam());
    write_back();
  }
  ~WrittenWeights() override { hwy::SetSupportedTargetsForTest(0); }

  void write_back() { cpu::run(Pass::write_back, tensors, 1, &checksums); }
  void refresh() { cpu::run(Pass::refresh, tensors, 1, &checksums); }

  std::vector<std::uint16_t> weights = std::vector<std::uint16_t>(300'000);
  std::vector<float> masters = std::vector(weights.size(), master);
  std::array<Tensor, 2> tensors{
      {{weights.data(), 4291, DType::fp16, "", masters.data()},
       {&weights[4291], weights.size() - 4291, DType::fp16, "", &masters[4291]}}};
  cpu::Checksums checksums;
};

TEST_P(WrittenWeights, AChangeOfOneBitAnywhereReachesItsMasterAlone) {
  for (std::size_t i = 0; i < weights.size(); i += i < 4200 ? 131 : i < 4300 ? 1 : 2011) {
    weights[i] ^= 1U << (i % 16);
    const float changed = scalar::widen(DType::fp16, weights[i]);
    refresh();
    ASSERT_EQ(std::exchange(masters[i], master), changed) << "at " << i;
    write_back();
  }
  EXPECT_EQ(masters, std::vector(weights.size(), master));
}

TEST_P(WrittenWeights, ChangesThatKeepAPlainSumAreFound) {
  for (const std::size_t distance : {1, 2, 4, 32, 64, 128, 1024, 2048}) {
    masters[0] = 2;
    write_back();
    std::swap(weights[0], weights[distance]);
    refresh();
    EXPECT_EQ(masters[0], 1);
    EXPECT_EQ(std::exchange(masters[distance], master), 2);
  }
}

TEST_P(WrittenWeights, ChecksumsServeOneRefreshOfTheSameList) {
  const auto reads_the_masters = [&] {
    masters[0] = 5;
    refresh();
    return std::exchange(masters[0], master) == 1;
  };
  EXPECT_EQ(reads_the_masters(), GetParam() == HWY_SCALAR);
  EXPECT_TRUE(reads_the_masters());
  write_back();
  checksums.forget();
  EXPECT_TRUE(reads_the_masters());
  write_back();
  --tensors[1].count;
  EXPECT_TRUE(reads_the_masters());
}

INSTANTIATE_TEST_SUITE_P(Cpu, WrittenWeights,
                         testing::ValuesIn(hwy::SupportedAndGeneratedTargets()));

TEST(Cpu, IndicesPastTwoToThe32) {
#if __has_feature(address_sanitizer)
  GTEST_SKIP() << "too slow under the sanitizers; the release build runs it";
#endif
  const HugeBuffer buffer;
  buffer.data()[HugeBuffer::aliased + 5] = 0x4200;  // 3
  buffer.data()[HugeBuffer::count - 1] = 0x7e00;
  const Tensor tensor{buffer.data(), HugeBuffer::count, DType::fp16};
  EXPECT_EQ(cpu::run(Pass::unscale, {&tensor, 1}, 2),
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
