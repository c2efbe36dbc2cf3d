// The C++ scaler as it is, for Python. _native.pyi describes it from that side.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "python/native/gradients.hpp"
#include "python/native/inbox.hpp"
#include "scalekeeper/deepspeed.hpp"
#include "scalekeeper/scaler.hpp"

namespace scalekeeper::python {
namespace {

struct HostScaler : Inbox, Scaler {
  explicit HostScaler(const Config& config) : Scaler(config, sink()) {}
};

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

void bind_evidence(nb::module_& module) {
  nb::class_<Evidence> evidence(module, "Evidence");
  evidence.def(nb::init<>())
      .def("add_loss", [](Evidence& self,
                          double loss) { self.findings.loss = merge(self.findings.loss, loss); })
      .def("set_rank", [](Evidence& self, std::uint32_t rank) { self.on_rank(rank); })
      .def("set_offender",
           [](Evidence& self, std::string_view name) { self.offender = TensorName(name); })
      .def_prop_ro("first_tensor",
                   [](const Evidence& self) {
                     const Place& first = self.findings.census.first;
                     return first.known() ? std::optional(first.tensor) : std::nullopt;
                   })
      .def_prop_ro("max_abs", [](const Evidence& self) { return self.findings.census.max_abs; })
      .def_prop_rw(
          "norm", [](const Evidence& self) { return self.findings.census.norm(); },
          [](Evidence& self, double norm) { self.findings.census.sum_squares = norm * norm; })
      .def_prop_ro("loss",
                   [](const Evidence& self) -> std::optional<double> {
                     const Loss& loss = self.findings.loss;
                     if (loss.status == LossStatus::unknown) return std::nullopt;
                     return loss.bad() ? (loss.status == LossStatus::inf ? INFINITY : NAN)
                                       : loss.sum / loss.count;
                   })
      .def("to_bytes", [](const Evidence& self) { return nb::bytes(&self, sizeof self); })
      .def_static("from_bytes",
                  [](const nb::bytes& bytes) {
                    Evidence read;
                    if (bytes.size() != sizeof read)
                      throw std::invalid_argument("the ranks run different builds of scalekeeper");
                    std::memcpy(&read, bytes.data(), sizeof read);
                    return read;
                  })
      .def_static("merge", [](const std::vector<Evidence>& all, bool shards) {
        return merge(all, shards ? Layout::shards : Layout::replicas);
      });
  for (const auto& [name, flag] : {std::pair{"flagged", &Findings::flagged},
                                   {"unscaled", &Findings::unscaled},
                                   {"finite_before_reduction", &Findings::finite_before_reduction},
                                   {"loss_is_local", &Findings::loss_is_local}}) {
    evidence.def_prop_rw(
        name, [flag](const Evidence& self) { return self.findings.*flag; },
        [flag](Evidence& self, bool value) { self.findings.*flag = value; });
  }
}

void bind_outcomes(nb::module_& module) {
  nb::class_<Decision>(module, "Decision")
      .def_prop_ro("apply", &Decision::apply)
      .def_prop_ro("reason", [](const Decision& self) { return to_string(self.reason); })
      .def_ro("multiplier", &Decision::multiplier)
      .def_ro("grad_norm", &Decision::grad_norm);
  nb::class_<Report>(module, "Report")
      .def_prop_ro("severity", [](const Report& self) { return to_string(self.severity()); })
      .def_prop_ro("message", &Report::message);
  // Python turns this into its own TrainingFailed, which can be pickled.
  const nb::handle failed = nb::exception<TrainingFailed>(module, "Failed").release();
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const TrainingFailed& failure) {
          const nb::tuple arguments =
              nb::make_tuple(failure.what(), to_string(failure.cause()), failure.report().step,
                             to_string(failure.report().reason));
          PyErr_SetObject(static_cast<PyObject*>(type), arguments.ptr());
        }
      },
      failed.ptr());
  // NOLINTNEXTLINE(*-unused-raii,*-keyword-missing)
  nb::exception<CheckpointError>(module, "CheckpointError", PyExc_ValueError);
}

void bind_scaler(nb::module_& module) {
  nb::class_<HostScaler>(module, "Scaler")
      .def(nb::init<const Config&>())
      .def_prop_ro("scale", &HostScaler::scale)
      .def("check", &HostScaler::check)
      .def("update", &HostScaler::update)
      .def("close_step",
           [](HostScaler& self) {
             if (self.in_step()) self.update();
           })
      .def("set_scale", &HostScaler::set_scale)
      .def("reconfigure", &HostScaler::reconfigure)
      .def("adopt", &HostScaler::adopt)
      .def("reset", &HostScaler::reset)
      .def("checkpoint", &HostScaler::checkpoint)
      .def("restore", &HostScaler::restore)
      .def("take_reports", &HostScaler::take)
      .def_prop_ro("state", [](const HostScaler& self) { return to_string(self.state()); })
      .def_prop_ro("bounds", &HostScaler::bounds)
      .def_prop_ro("steps", &HostScaler::steps)
      .def_prop_ro("skips", &HostScaler::skips)
      .def_prop_ro("clean_steps", &HostScaler::clean_steps)
      .def("warnings", [](const HostScaler& self) {
        std::vector<std::pair<std::string_view, bool>> all;
        for (const Warning warning : all_warnings)
          all.emplace_back(to_string(warning), self.warns(warning));
        return all;
      });
}

}  // namespace
}  // namespace scalekeeper::python

#define SCALEKEEPER_DEFINE_MODULE(name) NB_MODULE(name, module)

SCALEKEEPER_DEFINE_MODULE(SCALEKEEPER_MODULE) {  // NOLINT(performance-unnecessary-value-param)
  using namespace scalekeeper::python;           // NOLINT(google-build-using-namespace)
  nb::set_leak_warnings(false);                  // A scaler often lives until the interpreter ends.
  bind_config(module);
  bind_evidence(module);
  bind_outcomes(module);
  bind_scaler(module);
  bind_gradients(module);
#ifdef SCALEKEEPER_WITH_CUDA
  bind_resident(module);
#endif
}
