#include "properties/kernels/cuda_host.hpp"
#include "properties/kernels/kernel_case.hpp"
#include "scalekeeper/cuda/kernels.hpp"

namespace scalekeeper::properties {
namespace {

Census run_in_place(Pass pass, Tensors tensors, float multiplier) {
  cuda::TensorList list(tensors, nullptr);
  const Census* census = list.run(pass, multiplier, nullptr);
  cuda::require(cudaStreamSynchronize(nullptr), "running a pass");
  return !takes_census(pass) ? Census{} : fetch(census);
}

Census run_on_copy(Pass pass, Tensors tensors, float multiplier, std::span<std::byte> memory) {
  const auto device = cuda::allocate<std::byte>(memory.size());
  const auto moved = [&](void* host) -> void* {
    return host != nullptr ? device.get() + (static_cast<std::byte*>(host) - memory.data())
                           : nullptr;
  };
  std::vector<Tensor> on_device(tensors.begin(), tensors.end());
  for (Tensor& tensor : on_device) {
    tensor.data = moved(tensor.data);
    tensor.master = static_cast<float*>(moved(tensor.master));
  }
  transfer(device.get(), memory.data(), memory.size());
  const Census census = run_in_place(pass, on_device, multiplier);
  transfer(memory.data(), device.get(), memory.size());
  return census;
}

}  // namespace

Backend cuda_backend() {
  // The emulator can work on host memory, where the sanitizer guards each buffer.
  return {emulated ? "emulated_cuda" : "gpu",
          [](Pass pass, Tensors tensors, float multiplier, std::span<std::byte> memory) {
            return emulated ? run_in_place(pass, tensors, multiplier)
                            : run_on_copy(pass, tensors, multiplier, memory);
          },
          why_no_gpu()};
}

}  // namespace scalekeeper::properties
