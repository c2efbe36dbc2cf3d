// Each CUDA pass and the whole device step, beside a kernel that only reads the same bytes.
#include <cuda_runtime.h>
#include <curand_kernel.h>

#include <cstdio>
#include <numeric>
#include <optional>

#include "bench/workload.hpp"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/thread.cuh"
#include "scalekeeper/cuda/scaler.hpp"

namespace scalekeeper::bench {
namespace {

using cuda::require;

struct Job {
  const char* name;
  Pass pass;
  float magnitude;               // Of the values.
  unsigned data_moves;           // How often each byte of the data is read or written.
  unsigned master_moves;         // The same for the masters, if there are any.
  std::optional<Config> step{};  // Makes it a whole step, in place of the pass.
};

// Enough launches in one timing for the events' own cost not to count.
constexpr int launches = 10;
constexpr unsigned read_threads = 256;
constexpr unsigned read_loads = 4;

// Normally distributed, since constant data can move faster than real data does.
template <DType Type>
__global__ void fill_kernel(void* data, std::size_t count, float magnitude) {
  const std::size_t first = (blockIdx.x * blockDim.x) + threadIdx.x;
  curandStatePhilox4_32_10_t random;
  curand_init(1, first, 0, &random);
  for (std::size_t i = first; i < count; i += std::size_t{gridDim.x} * blockDim.x) {
    const float value[] = {magnitude * curand_normal(&random)};
    cuda::store<Type>(data, i, false, value);
  }
}

__global__ void read_kernel(const uint4* vectors, std::size_t count, unsigned* never) {
  unsigned all = 0;
  const std::size_t first = (std::size_t{blockIdx.x} * read_threads * read_loads) + threadIdx.x;
#pragma unroll
  for (unsigned k = 0; k < read_loads; ++k) {
    const std::size_t i = first + (k * read_threads);
    const uint4 vector = i < count ? vectors[i] : uint4{};
    all |= vector.x | vector.y | vector.z | vector.w;
  }
  if (all == 0x12345678) *never = all;
}

__global__ void delay_kernel(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {
  }
}

// The device's time for one call. The host gets a head start, so that its launches do not count.
double seconds(const auto& enqueue) {
  cudaEvent_t start = nullptr;
  cudaEvent_t stop = nullptr;
  require(cudaEventCreate(&start), "creating an event");
  require(cudaEventCreate(&stop), "creating an event");
  cuda::launch(delay_kernel, 1, 1, nullptr, 500'000);
  require(cudaEventRecord(start), "recording an event");
  for (int i = 0; i < launches; ++i) enqueue();
  require(cudaEventRecord(stop), "recording an event");
  require(cudaEventSynchronize(stop), "waiting");
  float milliseconds = 0;
  require(cudaEventElapsedTime(&milliseconds, start, stop), "reading the time");
  cudaEventDestroy(start);
  cudaEventDestroy(stop);
  return milliseconds / 1e3 / launches;
}

void time_job(benchmark::State& state, const Shape& shape, DType dtype, const Job& job) {
  const std::size_t total = std::reduce(shape.counts.begin(), shape.counts.end());
  const std::size_t bytes = total * size_of(dtype);
  const std::size_t master_bytes = job.master_moves > 0 ? total * sizeof(float) : 0;
  std::size_t free = 0;
  std::size_t installed = 0;
  require(cudaMemGetInfo(&free, &installed), "asking for free memory");
  if (bytes + master_bytes > free / 10 * 9) return state.SkipWithError("it does not fit this card");
  const auto data = cuda::allocate<char>(bytes + master_bytes);
  const auto never = cuda::allocate<unsigned>();
  const auto fill = dtype == DType::fp16   ? fill_kernel<DType::fp16>
                    : dtype == DType::bf16 ? fill_kernel<DType::bf16>
                                           : fill_kernel<DType::fp32>;
  cuda::launch(fill, 1024, 256, nullptr, data.get(), total, job.magnitude);
  std::vector<Tensor> tensors;
  std::size_t at = 0;
  for (const std::size_t count : shape.counts) {
    float* master = master_bytes > 0 ? reinterpret_cast<float*>(data.get() + bytes) + at : nullptr;
    tensors.push_back({data.get() + (at * size_of(dtype)), count, dtype, "", master});
    at += count;
  }
  cuda::TensorList list(tensors, nullptr);
  list.run(Pass::multiply, 1.0F, nullptr);  // Fills the masters.
  cuda::Scaler scaler(job.step.value_or(Config{}), nullptr);

  const auto kernel = [&] {
    if (job.step) {
      scaler.step(nullptr, list, nullptr);
    } else {
      list.run(job.pass, -1.0F, nullptr);
    }
  };
  const auto plain = [&] {
    const std::size_t vectors = (bytes + master_bytes) / 16;
    cuda::launch(read_kernel, (vectors / read_threads / read_loads) + 1, read_threads, nullptr,
                 reinterpret_cast<const uint4*>(data.get()), vectors, never.get());
  };
  const std::size_t moved = (bytes * job.data_moves) + (master_bytes * job.master_moves);
  const double reads = static_cast<double>(moved) / static_cast<double>(bytes + master_bytes);
  time_beside(
      state, moved, [&] { return seconds(kernel); }, [&] { return reads * seconds(plain); });
}

void register_all() {
  // A scale of 1 and a wide limit leave the data as it is.
  const Config plain{.scaling = Scaling::none};
  Config clipping = plain;
  clipping.max_norm = 1e30;
  const Job jobs[] = {{"census", Pass::census, 100, 1, 0},
                      {"census_all_nan", Pass::census, NAN, 1, 0},
                      {"census_tiny", Pass::census, 1e-20F, 1, 0},
                      {"multiply", Pass::multiply, 100, 2, 0},
                      {"unscale", Pass::unscale, 100, 2, 0},
                      {"unscale_to_masters", Pass::unscale, 100, 1, 1},
                      {"accumulate", Pass::accumulate, 100, 1, 2},
                      {"refresh", Pass::refresh, 100, 1, 1},
                      {"write_back", Pass::write_back, 100, 1, 1},
                      {"step", Pass::unscale, 100, 2, 0, plain},
                      {"step_below_max_norm", Pass::census, 100, 1, 0, clipping}};
  std::vector<Shape> all = shapes();
  all.push_back({"64x16M", std::vector<std::size_t>(64, std::size_t{1} << 24)});
  all.push_back({"300x100003", std::vector<std::size_t>(300, 100'003)});
  for (const Shape& shape : all) {
    for (const Job& job : jobs) {
      for (const DType dtype : {DType::fp16, DType::bf16, DType::fp32}) {
        if (job.master_moves > 0 && dtype != DType::fp16) continue;
        if (job.magnitude < 1 && dtype == DType::fp16) continue;
        const std::string name = std::string(job.name) + "/" + shape.name + "/" + name_of(dtype);
        benchmark::RegisterBenchmark(name.c_str(), time_job, shape, dtype, job)
            ->UseManualTime()
            ->Iterations(5)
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
