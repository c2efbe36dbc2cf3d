// What only the CUDA back end has. It runs on a GPU, and on the emulator.
#include <gmock/gmock.h>

#include <array>
#include <cmath>

#include "kernels/cuda/layout.hpp"
#include "properties/kernels/cuda_host.hpp"
#include "scalekeeper/cuda/kernels.hpp"
#include "tests/kernels/huge_buffer.hpp"
#include "tests/kernels/on_backend.hpp"

#ifdef SCALEKEEPER_EMULATED_CUDA
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/pass.cuh"
#endif

namespace scalekeeper::properties {

std::vector<Backend> backends_under_test() { return {cuda_backend()}; }

namespace {

using Cuda = OnBackend;

TEST_P(Cuda, AListIsReusedAndFollowsItsTensorsToNewAddresses) {
  const auto memory = cuda::allocate<float>(4);
  const std::array<float, 4> values{3, 4, 0.5F, NAN};
  transfer(memory.get(), values.data(), 4);
  Tensor tensor{memory.get(), 2};
  cuda::TensorList list({&tensor, 1}, nullptr);
  EXPECT_EQ(fetch(list.run(Pass::unscale, memory.get() + 2, nullptr)).norm(), 5);
  EXPECT_EQ(fetch(list.run(Pass::census, 1.0F, nullptr)).norm(), 2.5);
  tensor.data = memory.get() + 2;
  list.rebind({&tensor, 1}, nullptr);
  EXPECT_EQ(fetch(list.run(Pass::census, 1.0F, nullptr)).nan, 1U);
  EXPECT_THROW(list.rebind({}, nullptr), std::invalid_argument);
  EXPECT_THROW(list.run(Pass::accumulate, 1.0F, nullptr), std::invalid_argument);
}

TEST_P(Cuda, EachPassOverSeveralBlocksHasItsOwnCensus) {
  const std::vector<float> ones(3 * cuda::block_warps * cuda::chunk_values, 1);
  const auto memory = cuda::allocate<float>(ones.size());
  transfer(memory.get(), ones.data(), ones.size());
  const Tensor tensor{memory.get(), ones.size()};
  cuda::TensorList list({&tensor, 1}, nullptr);
  for (const double square : {1, 4, 16}) {
    EXPECT_EQ(fetch(list.run(Pass::unscale, 2.0F, nullptr)).sum_squares,
              square * static_cast<double>(ones.size()));
  }
}

// Only then does a warp take several chunks, and move on from one tensor to another.
TEST_P(Cuda, BlocksShareTensorsWhenThereAreMoreChunksThanWarps) {
  constexpr std::size_t tensors = (std::size_t{2} * cuda::max_blocks * cuda::block_warps) + 400;
  KernelCase input{Pass::unscale, 0.5F,
                   std::vector(tensors, TensorCase{DType::fp32, {0x3f800000}})};
  input.tensors[1000] = {DType::bf16, std::vector<std::uint32_t>(100'001, 0x4040), 3};
  input.tensors[1000].bits[90'000] = 0x7f80;
  EXPECT_EQ(difference_from_reference(GetParam(), input), "");
}

TEST_P(Cuda, IndicesPastTwoToThe32) {
  constexpr std::size_t three = HugeBuffer::aliased + 5;
  constexpr std::size_t nan = HugeBuffer::count - 1;
#ifdef SCALEKEEPER_EMULATED_CUDA
  // All of it would take minutes, so the chunks are numbered to make the first lie at 2^32.
  const HugeBuffer buffer;
  std::uint16_t* data = buffer.data();
#else
  std::size_t free = 0;
  std::size_t total = 0;
  cuda::require(cudaMemGetInfo(&free, &total), "asking for free memory");
  if (free < 9'000'000'000) GTEST_SKIP() << "it needs 9 GB of GPU memory";
  const auto buffer = cuda::allocate<std::uint16_t>(HugeBuffer::count);
  std::uint16_t* data = buffer.get();
  cuda::require(cudaMemsetAsync(data, 0, HugeBuffer::count * 2, nullptr), "clearing");
#endif
  const std::array<std::uint16_t, 2> planted{0x4200, 0x7e00};
  transfer(data + three, planted.data(), 1);
  transfer(data + nan, &planted[1], 1);
#ifdef SCALEKEEPER_EMULATED_CUDA
  const cuda::Segment segment{
      data, nullptr,    HugeBuffer::count, -(HugeBuffer::aliased / cuda::chunk_values),
      0,    DType::fp16};
  const auto scratch = std::make_unique<cuda::Scratch>();
  cuda::launch(cuda::pass_kernel<Pass::unscale>, 2, cuda::block_threads, nullptr, &segment, 1U,
               cuda::chunks_in(HugeBuffer::count - HugeBuffer::aliased), cuda::Multiplier(2.0F),
               scratch.get());
  const Census census = fetch(&scratch->total);
#else
  const Tensor tensor{data, HugeBuffer::count, DType::fp16};
  cuda::TensorList list({&tensor, 1}, nullptr);
  const Census census = fetch(list.run(Pass::unscale, 2.0F, nullptr));
#endif
  EXPECT_EQ(census, (Census{0, 0, 1, 0, 9, 3, {0, 0, nan}}));
  EXPECT_EQ(fetch(data + three), 0x4600);
}

}  // namespace

INSTANTIATE_TEST_SUITE_P(Kernels, Cuda, testing::ValuesIn(backends_under_test()), name_of_backend);

}  // namespace scalekeeper::properties
