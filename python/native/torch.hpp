// What the extension needs of PyTorch. It goes through DLPack and Python, so nothing links to it.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>

#include "scalekeeper/gradients.hpp"

namespace scalekeeper::python {

namespace nb = nanobind;

struct View {
  Tensor tensor;
  int device = host_device;
};

// Nothing if the kernels cannot work on the tensor as it is. Its values must fill one stretch of
// memory, in any order, and those of `master`, unless that is None, must be fp32 in the same order.
// A GPU must have passed `probe`.
std::optional<View> view_of(nb::handle tensor, nb::handle master);

// With PyTorch's streams and memory. Null in a build without CUDA.
std::shared_ptr<engine::Gpus> gpus();

void bind_devices(nb::module_& module);

}  // namespace scalekeeper::python
