// The wording of origins, for the package's `origin` folder.
#include "python/native/origin.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "scalekeeper/report.hpp"

namespace scalekeeper::python {

void bind_origin(nanobind::module_& module) {
  namespace nb = nanobind;
  nb::class_<Origin> origin(module, "Origin");
  nb::enum_<Origin::Phase>(origin, "Phase")
      .value("forward", Origin::Phase::forward)
      .value("backward", Origin::Phase::backward);
  nb::enum_<Origin::Kind>(origin, "Kind")
      .value("overflow", Origin::Kind::overflow)
      .value("invalid", Origin::Kind::invalid)
      .value("input", Origin::Kind::input)
      .value("weight", Origin::Kind::weight);
  nb::enum_<Origin::Rescue>(origin, "Rescue")
      .value("unavailable", Origin::Rescue::unavailable)
      .value("possible", Origin::Rescue::possible)
      .value("tried", Origin::Rescue::tried);
  nb::enum_<DType>(origin, "DType")
      .value("fp16", DType::fp16)
      .value("bf16", DType::bf16)
      .value("fp32", DType::fp32);
  origin.def(nb::init<>())
      .def_rw("module", &Origin::module, nb::arg().none())
      .def_rw("operation", &Origin::operation)
      .def_rw("source", &Origin::source)
      .def_rw("tensor", &Origin::tensor)
      .def_rw("phase", &Origin::phase)
      .def_rw("kind", &Origin::kind)
      .def_rw("dtype", &Origin::dtype)
      .def_rw("magnitude", &Origin::magnitude, nb::arg().none())
      .def_rw("rank", &Origin::rank, nb::arg().none())
      .def_rw("rescue", &Origin::rescue)
      .def_prop_ro("message", &Origin::message)
      .def_prop_ro("advice", &Origin::advice);
  module.def(
      "failure_message",
      [](Report failure, std::optional<Origin> found) {
        failure.origin_sought = true;
        failure.origin = std::move(found);
        return failure.message();
      },
      nb::arg(), nb::arg().none());
  module.def("search_message", &search_message, nb::arg(), nb::arg().none(), nb::arg());
  module.def("rescue_message",
             [](std::uint64_t step, const Origin& cause, const std::vector<std::string>& modules) {
               return rescue_message(step, cause, modules);
             });
}

}  // namespace scalekeeper::python
