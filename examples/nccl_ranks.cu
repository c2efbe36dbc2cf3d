// One rank for each GPU of this machine, each with a shard of the gradients. They agree on every
// step through NCCL, and no step waits for the host. From step 31 the last rank's loss is NaN.
#include <cuda_runtime.h>
#include <nccl.h>

#include <cmath>
#include <cstdio>
#include <future>
#include <scalekeeper/cuda/scaler.hpp>
#include <vector>

namespace {

namespace sk = scalekeeper;
using sk::cuda::require;

constexpr unsigned count = 256;

void require(ncclResult_t status) {
  if (status != ncclSuccess) throw std::runtime_error(ncclGetErrorString(status));
}

__global__ void backward(float value, const float* scale, float* loss, float* gradients) {
  *loss = value;
  gradients[threadIdx.x] = value * *scale;
}

// Returns whether the run stopped, and blamed the last rank.
bool train(unsigned rank, unsigned ranks, ncclComm_t communicator) {
  require(cudaSetDevice(static_cast<int>(rank)), "choosing a device");
  cudaStream_t stream = nullptr;
  require(cudaStreamCreate(&stream), "creating a stream");
  const auto loss = sk::cuda::allocate<float>();
  const auto shard = sk::cuda::allocate<float>(count);
  const sk::Tensor tensor{shard.get(), count, sk::DType::fp32, "weight"};
  sk::cuda::TensorList gradients({&tensor, 1}, stream);

  // Every rank gets the same reports, so one of them prints.
  sk::cuda::Scaler scaler({.max_norm = 1.0}, stream, rank == 0 ? sk::log_to_stderr() : nullptr);
  scaler.join(rank, ranks, sk::Layout::shards,
              [=](const void* mine, void* all, std::size_t bytes, cudaStream_t on) {
                require(ncclAllGather(mine, all, bytes, ncclChar, communicator, on));
              });
  try {
    for (int step = 1; step <= 100; ++step) {
      const float value = step > 30 && rank == ranks - 1 ? NAN : 0.25F;
      backward<<<1, count, 0, stream>>>(value, scaler.scale(), loss.get(), shard.get());
      scaler.step(loss.get(), gradients, stream);
    }
    scaler.synchronize(stream);
  } catch (const sk::TrainingFailed& failure) {
    const unsigned blamed = failure.report().evidence.findings.loss.rank;
    std::printf("rank %u of %u: stopped at step %d by rank %u\n", rank, ranks,
                static_cast<int>(failure.report().step), blamed);
    return blamed == ranks - 1;
  }
  return false;
}

}  // namespace

int main() {
  try {
    int ranks = 0;
    require(cudaGetDeviceCount(&ranks), "counting the devices");
    std::vector<ncclComm_t> communicators(ranks);
    require(ncclCommInitAll(communicators.data(), ranks, nullptr));
    std::vector<std::future<bool>> runs;
    for (int rank = 0; rank < ranks; ++rank)
      runs.push_back(std::async(std::launch::async, train, rank, ranks, communicators[rank]));
    bool agreed = true;
    for (auto& run : runs) agreed = run.get() && agreed;
    for (ncclComm_t communicator : communicators) require(ncclCommDestroy(communicator));
    return agreed ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
