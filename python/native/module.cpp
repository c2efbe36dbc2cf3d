// The extension module. _native.pyi describes it from Python's side.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "python/native/engine.hpp"
#include "python/native/gradients.hpp"
#include "python/native/origin.hpp"
#include "scalekeeper/deepspeed.hpp"
#include "scalekeeper/engine.hpp"

namespace scalekeeper::python {
namespace {

void bind_config(nb::module_& module) {
  nb::enum_<Scaling>(module, "Scaling")
      .value("dynamic", Scaling::dynamic)
      .value("fixed", Scaling::fixed)
      .value("none", Scaling::none);
  nb::class_<Config>(module, "Config")
      .def(nb::init<>())
      .def(nb::init<const Config&>())
      .def_rw("scaling", &Config::scaling)
      .def_rw("init_scale", &Config::init_scale, nb::arg().none())
      .def_rw("min_scale", &Config::min_scale, nb::arg().none())
      .def_rw("max_scale", &Config::max_scale, nb::arg().none())
      .def_rw("patience", &Config::patience)
      .def_rw("max_norm", &Config::max_norm, nb::arg().none())
      .def_rw("growth_factor", &Config::growth_factor, nb::arg().none())
      .def_rw("backoff_factor", &Config::backoff_factor, nb::arg().none())
      .def_rw("growth_interval", &Config::growth_interval, nb::arg().none())
      .def_rw("hysteresis", &Config::hysteresis, nb::arg().none());
  module.def("read_deepspeed_config", [](std::string_view text) {
    DeepSpeedConfig read = read_deepspeed_config(text);
    return std::pair(read.config, std::move(read.notices));
  });
}

std::optional<double> mean_of(const Loss& loss) {
  if (loss.status == LossStatus::unknown) return std::nullopt;
  if (loss.bad()) return loss.status == LossStatus::inf ? INFINITY : NAN;
  return loss.sum / loss.count;
}

void bind_outcomes(nb::module_& module) {
  nb::class_<Decision>(module, "Decision")
      .def_prop_ro("apply", &Decision::apply)
      .def_prop_ro("reason", [](const Decision& self) { return to_string(self.reason); })
      .def_ro("grad_norm", &Decision::grad_norm);
  nb::class_<Report>(module, "Report")
      .def_prop_ro("severity", [](const Report& self) { return to_string(self.severity()); })
      .def_prop_ro("message", &Report::message);
  nb::class_<StepSummary>(module, "StepSummary")
      .def_ro("step", &StepSummary::step)
      .def_ro("optimizer", &StepSummary::optimizer)
      .def_ro("several_optimizers", &StepSummary::several_optimizers)
      .def_ro("decision", &StepSummary::decision)
      .def_ro("scale", &StepSummary::scale)
      .def_ro("warnings", &StepSummary::warnings)
      .def_prop_ro("loss", [](const StepSummary& self) { return mean_of(self.loss); })
      .def_prop_ro("state", [](const StepSummary& self) { return to_string(self.state); });
  nb::list warnings;
  for (const Warning warning : all_warnings) warnings.append(to_string(warning));
  module.attr("WARNINGS") = nb::tuple(warnings);
}

void bind_errors(nb::module_& module) {
  // Python turns this into its own TrainingFailed, which can be pickled.
  const nb::handle failed = nb::exception<TrainingFailed>(module, "Failed").release();
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const TrainingFailed& failure) {
          const nb::tuple arguments = nb::make_tuple(
              Report(failure.report()), to_string(failure.cause()), failure.report().step);
          PyErr_SetObject(static_cast<PyObject*>(type), arguments.ptr());
        }
      },
      failed.ptr());
  // NOLINTBEGIN(*-unused-raii,*-keyword-missing)
  nb::exception<CheckpointError>(module, "CheckpointError", PyExc_ValueError);
  nb::exception<Fp16InPlace>(module, "Fp16InPlace", PyExc_ValueError);
  // NOLINTEND(*-unused-raii,*-keyword-missing)
}

}  // namespace
}  // namespace scalekeeper::python

#define SCALEKEEPER_DEFINE_MODULE(name) NB_MODULE(name, module)

SCALEKEEPER_DEFINE_MODULE(SCALEKEEPER_MODULE) {  // NOLINT(performance-unnecessary-value-param)
  using namespace scalekeeper::python;           // NOLINT(google-build-using-namespace)
  nb::set_leak_warnings(false);                  // A scaler often lives until the interpreter ends.
  bind_config(module);
  bind_outcomes(module);
  bind_errors(module);
  bind_devices(module);
  bind_gradients(module);
  bind_engine(module);
  bind_origin(module);
}
