#pragma once

#include <nanobind/nanobind.h>

namespace scalekeeper::python {

void bind_origin(nanobind::module_& module);

}  // namespace scalekeeper::python
