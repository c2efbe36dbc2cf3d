#pragma once

#include <cuda_runtime_api.h>

#include "scalekeeper/decision.hpp"

namespace scalekeeper::python {

// Writes a decision on the device as a fused optimizer reads it: `found_inf` is exactly 0 or 1,
// and it divides by `grad_scale`.
void publish(const Decision* decision, float* found_inf, float* grad_scale, cudaStream_t stream);

}  // namespace scalekeeper::python
