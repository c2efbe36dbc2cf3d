#include "python/native/publish.hpp"

#include "kernels/cuda/launch.cuh"

namespace scalekeeper::python {
namespace {

__global__ void publish_kernel(const Decision* decision, float* found_inf, float* grad_scale) {
  *found_inf = decision->apply() ? 0 : 1;
  *grad_scale = decision->apply() ? 1 / decision->multiplier : 1;
}

}  // namespace

void publish(const Decision* decision, float* found_inf, float* grad_scale, cudaStream_t stream) {
  cuda::launch(publish_kernel, 1, 1, stream, decision, found_inf, grad_scale);
}

}  // namespace scalekeeper::python
