#pragma once

#include <nanobind/nanobind.h>

namespace scalekeeper::python {

void bind_engine(nanobind::module_& module);

}  // namespace scalekeeper::python
