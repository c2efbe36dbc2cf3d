#pragma once

#include <cuda_runtime.h>

#include "scalekeeper/cuda/runtime.hpp"

namespace scalekeeper::cuda {

// A launch without <<<>>>, so that the emulator can compile it as plain C++.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, cudaStream_t stream,
            const Arguments&... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(threads);
  config.stream = stream;
  require(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace scalekeeper::cuda
