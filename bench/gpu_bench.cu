// The CUDA census and the whole device step, beside a kernel that only reads the same bytes.
#include <cuda_runtime.h>

#include <cstdio>
#include <numeric>

#include "bench/workload.hpp"
#include "kernels/cuda/launch.cuh"
#include "scalekeeper/cuda/scaler.hpp"

namespace scalekeeper::bench {
namespace {

using cuda::require;

enum class Job : std::uint8_t { census, census_all_nan, step, step_with_clipping };

__global__ void read_kernel(const uint4* vectors, std::size_t count, unsigned* never) {
  unsigned all = 0;
  const std::size_t stride = std::size_t{gridDim.x} * blockDim.x;
#pragma unroll 4
  for (std::size_t i = (blockIdx.x * blockDim.x) + threadIdx.x; i < count; i += stride) {
    const uint4 vector = vectors[i];
    all |= vector.x | vector.y | vector.z | vector.w;
  }
  if (all == 0x12345678) *never = all;
}

double seconds(const auto& enqueue) {
  cudaEvent_t start = nullptr;
  cudaEvent_t stop = nullptr;
  require(cudaEventCreate(&start), "creating an event");
  require(cudaEventCreate(&stop), "creating an event");
  require(cudaEventRecord(start), "recording an event");
  enqueue();
  require(cudaEventRecord(stop), "recording an event");
  require(cudaEventSynchronize(stop), "waiting");
  float milliseconds = 0;
  require(cudaEventElapsedTime(&milliseconds, start, stop), "reading the time");
  cudaEventDestroy(start);
  cudaEventDestroy(stop);
  return milliseconds / 1e3;
}

void time_job(benchmark::State& state, const Shape& shape, DType dtype, Job job) {
  const std::size_t bytes = std::reduce(shape.counts.begin(), shape.counts.end()) * size_of(dtype);
  const auto data = cuda::allocate<char>(bytes);
  const auto never = cuda::allocate<unsigned>();
  require(cudaMemset(data.get(), job == Job::census_all_nan ? 0xff : 0x3c, bytes), "filling");
  std::vector<Tensor> tensors;
  char* at = data.get();
  for (const std::size_t count : shape.counts) {
    tensors.push_back({at, count, dtype});
    at += count * size_of(dtype);
  }
  cuda::TensorList list(tensors, nullptr);
  // A scale of 1 and a wide limit do all the work, and leave the data as it is.
  Config config{.scaling = Scaling::none};
  if (job == Job::step_with_clipping) config.max_norm = 1e30;
  cuda::Scaler scaler(config, nullptr);

  const auto kernel = [&] {
    if (job < Job::step) {
      list.run(Pass::census, 1.0F, nullptr);
    } else {
      scaler.step(nullptr, list, nullptr);
    }
  };
  const auto plain = [&] {
    cuda::launch(read_kernel, 8192, 256, nullptr, reinterpret_cast<const uint4*>(data.get()),
                 bytes / 16, never.get());
  };
  const std::size_t passes = job == Job::step ? 2 : job == Job::step_with_clipping ? 3 : 1;
  time_beside(
      state, bytes * passes, [&] { return seconds(kernel); },
      [&] { return static_cast<double>(passes) * seconds(plain); });
}

void register_all() {
  std::vector<Shape> all = shapes();
  all.push_back({"64x16M", std::vector<std::size_t>(64, std::size_t{1} << 24)});
  for (const Shape& shape : all) {
    for (const auto& [label, job] : {std::pair{"census", Job::census},
                                     {"census_all_nan", Job::census_all_nan},
                                     {"step", Job::step},
                                     {"step_with_clipping", Job::step_with_clipping}}) {
      for (const DType dtype : {DType::fp16, DType::bf16, DType::fp32}) {
        const std::string name = std::string(label) + "/" + shape.name + "/" + name_of(dtype);
        benchmark::RegisterBenchmark(name.c_str(), time_job, shape, dtype, job)
            ->UseManualTime()
            ->Iterations(50)
            ->Unit(benchmark::kMicrosecond);
      }
    }
  }
}

}  // namespace
}  // namespace scalekeeper::bench

int main(int argc, char** argv) {
  cudaDeviceProp card{};
  if (const cudaError_t status = cudaGetDeviceProperties(&card, 0); status != cudaSuccess) {
    std::fprintf(stderr, "no GPU: %s\n", cudaGetErrorString(status));
    return 2;
  }
  benchmark::AddCustomContext("gpu", card.name);
  scalekeeper::bench::register_all();
  return scalekeeper::bench::run_all(argc, argv);
}
