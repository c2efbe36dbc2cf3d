// Gives an `Engine` and its `Gradients` the use of CUDA devices.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "scalekeeper/cuda/runtime.hpp"
#include "scalekeeper/gradients.hpp"

namespace scalekeeper::cuda {

// What a framework has for each device.
struct Framework {
  std::function<cudaStream_t(int device)> current_stream;
  // Memory on that GPU, or pinned memory for `host_device`. By default it comes from CUDA.
  std::function<Memory(int device, std::size_t bytes)> allocate{};
};

[[nodiscard]] std::shared_ptr<engine::Gpus> gpus(Framework framework);

// How often this process has had to wait for a GPU's answer. Staying `Engine::lag` steps behind
// does not count.
[[nodiscard]] std::uint64_t host_waits();

// Why the kernels cannot run on the device, such as an old driver. Empty if they can.
[[nodiscard]] std::string probe(int device);

}  // namespace scalekeeper::cuda
