// The scaler's state on the device, and the one-thread kernels that move it on.
// NOLINTBEGIN(*-c-arrays): std::array is host code
#pragma once

#include <cuda_runtime.h>

#include "scaler/core.hpp"
#include "scaler/machine/walker.hpp"

namespace scalekeeper::cuda {

// The latest records. A failure is never overwritten, as nothing is recorded after it.
struct Ring {
  // One step of the most optimizers allowed, or 32 steps of one.
  static constexpr std::uint32_t capacity = max_optimizers + 1;

  std::uint64_t written = 0;
  Record records[capacity];
};

struct Resident {
  Policy policy;
  Core core;
  float scale = 1;
  float inverse_scale = 1;
  Decision decisions[max_optimizers];
  Ring ring;

  SCALEKEEPER_HD void publish(const Record& record) {
    scale = power_of_two(core.memory.exponent);
    inverse_scale = power_of_two(-core.memory.exponent);
    if (record.kind != Record::Kind::nothing)
      ring.records[ring.written++ % Ring::capacity] = record;
  }
};

struct CheckArguments {
  std::uint32_t optimizer;
  const float* loss;
  const Census* census;
  bool unscaled;
  bool then_update;  // Saves a launch.
};

static __global__ void update_kernel(Resident* resident) {
  resident->publish(resident->core.update<machine::Walker>(resident->policy));
}

static __global__ void check_kernel(Resident* resident, CheckArguments arguments) {
  const Findings findings{.census = *arguments.census,
                          .loss = arguments.loss != nullptr ? Loss(*arguments.loss) : Loss(),
                          .unscaled = arguments.unscaled};
  Core& core = resident->core;
  const Record record =
      core.check<machine::Walker>(resident->policy, arguments.optimizer, findings);
  resident->decisions[arguments.optimizer] = record.decision;
  resident->publish(record);
  if (arguments.then_update) resident->publish(core.update<machine::Walker>(resident->policy));
}

static __global__ void reseed_kernel(Resident* resident, std::int32_t exponent) {
  resident->publish(resident->core.reseed<machine::Walker>(resident->policy, exponent));
}

}  // namespace scalekeeper::cuda
// NOLINTEND(*-c-arrays)
