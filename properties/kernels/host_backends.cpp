#include <hwy/targets.h>

#include "properties/kernels/kernel_case.hpp"
#include "scalekeeper/kernels.hpp"

namespace scalekeeper::properties {

Backend reference_backend() {
  return {"reference", [](Pass pass, Tensors tensors, float multiplier, std::span<std::byte>) {
            return reference::run(pass, tensors, multiplier);
          }};
}

std::vector<Backend> cpu_backends() {
  std::vector<Backend> backends;
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    backends.push_back({hwy::TargetName(target), [target](Pass pass, Tensors tensors,
                                                          float multiplier, std::span<std::byte>) {
                          hwy::SetSupportedTargetsForTest(target);
                          const Census census = cpu::run(pass, tensors, multiplier);
                          hwy::SetSupportedTargetsForTest(0);
                          return census;
                        }});
  }
  return backends;
}

}  // namespace scalekeeper::properties
