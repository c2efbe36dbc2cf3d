// A PyTorch tensor as the kernels see it. It is read through DLPack, so nothing links to PyTorch.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "scalekeeper/tensor.hpp"

namespace scalekeeper::python {

namespace nb = nanobind;

inline constexpr int cpu_device = -1;

struct View {
  Tensor tensor;
  int device = cpu_device;
};

// Nothing if the kernels cannot work on the tensor as it is. Its values must fill one stretch of
// memory, in any order, and those of `master`, unless that is None, must be fp32 in the same order.
std::optional<View> view_of(nb::handle tensor, nb::handle master);

}  // namespace scalekeeper::python
