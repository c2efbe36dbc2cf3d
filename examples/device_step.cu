// A training step that never waits for the GPU, captured once and replayed as a CUDA graph.
// It fits a million weights to 1, with the gradients held in fp16.
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdio>
#include <exception>
#include <scalekeeper/cuda/scaler.hpp>
#include <stdexcept>

namespace {

namespace sk = scalekeeper;
using sk::cuda::require;

constexpr unsigned count = 1U << 20;
constexpr unsigned threads = 256;

// The loss is the mean of (weight - 1)^2 / 2. Without the scale, these gradients would underflow.
__global__ void backward(const float* weights, const float* scale, __half* gradients) {
  const unsigned i = (blockIdx.x * blockDim.x) + threadIdx.x;
  gradients[i] = __float2half_rn(*scale * (weights[i] - 1) / count);
}

__global__ void descend(const sk::Decision* decision, const float* gradients, float* weights) {
  const unsigned i = (blockIdx.x * blockDim.x) + threadIdx.x;
  if (decision->apply()) weights[i] -= 0.1F * count * gradients[i];
}

void train() {
  cudaStream_t stream = nullptr;
  require(cudaStreamCreate(&stream), "creating a stream");
  const auto weights = sk::cuda::allocate<float>(count);
  const auto halves = sk::cuda::allocate<__half>(count);
  const auto masters = sk::cuda::allocate<float>(count);
  require(cudaMemsetAsync(weights.get(), 0, count * sizeof(float), stream), "clearing the weights");

  const sk::Tensor tensor{halves.get(), count, sk::DType::fp16, "weights", masters.get()};
  sk::cuda::TensorList gradients({&tensor, 1}, stream);
  sk::cuda::Scaler scaler({}, stream, sk::log_to_stderr(sk::Severity::info));

  cudaGraph_t graph = nullptr;
  cudaGraphExec_t step = nullptr;
  require(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "starting the capture");
  backward<<<count / threads, threads, 0, stream>>>(weights.get(), scaler.scale(), halves.get());
  const sk::Decision* decision = scaler.step(/*loss=*/nullptr, gradients, stream);
  descend<<<count / threads, threads, 0, stream>>>(decision, masters.get(), weights.get());
  require(cudaStreamEndCapture(stream, &graph), "ending the capture");
  require(cudaGraphInstantiate(&step, graph, 0), "instantiating the graph");

  for (int i = 0; i < 100; ++i) {
    require(cudaGraphLaunch(step, stream), "launching the graph");
    scaler.poll(stream);
  }
  scaler.synchronize(stream);

  float weight = 0;
  require(cudaMemcpy(&weight, weights.get(), sizeof weight, cudaMemcpyDefault), "reading a weight");
  std::printf("after 100 steps the first weight is %.3f\n", weight);
  cudaGraphExecDestroy(step);
  cudaGraphDestroy(graph);
  cudaStreamDestroy(stream);
  if (!(std::abs(weight - 1) < 5e-4F)) throw std::runtime_error("it should have reached 1");
}

}  // namespace

int main() {
  try {
    train();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
