// The engine, for Python. Device memory is passed as addresses.
#include "python/native/engine.hpp"

#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <mutex>
#include <utility>
#include <vector>

#include "python/native/gradients.hpp"
#include "scalekeeper/engine.hpp"

namespace scalekeeper::python {
namespace {

using namespace nb::literals;  // NOLINT(google-build-using-namespace)
using Address = std::uintptr_t;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);  // NOLINT(*-no-int-to-ptr)
}

// Reports wait here until Python takes them, as a sink must not run code that can raise.
struct News {
  std::vector<Report> reports;
  std::vector<StepSummary> steps;
};

struct LockedEngine {
  explicit LockedEngine(const Config& config)
      : engine(
            config, [this](const Report& report) { news.reports.push_back(report); },
            [this](const StepSummary& step) {
              if (keeps_steps) news.steps.push_back(step);
            },
            gpus()) {}

  News news;
  bool keeps_steps = false;
  Engine engine;
  // Another thread may read the metrics while a step has let go of the GIL.
  std::recursive_mutex mutex;

  // For a call that is over at once.
  auto quickly(const auto& call) {
    std::unique_lock lock(mutex, std::try_to_lock);
    if (!lock) {
      const nb::gil_scoped_release unlocked;
      lock.lock();
    }
    return call(engine);
  }

  // For one that may take long, or wait for a GPU.
  auto slowly(const auto& call) {
    const nb::gil_scoped_release unlocked;
    const std::lock_guard lock(mutex);
    return call(engine);
  }

  auto on_state(const auto& call) {
    return quickly([](Engine& e) { return e.gpu(); }) ? slowly(call) : quickly(call);
  }
};

// These three turn a member of Engine or Scaler into a method.

template <class Result, class... Arguments>
auto quick(Result (Engine::*member)(Arguments...) const) {
  return [member](LockedEngine& self, Arguments... arguments) {
    return self.quickly([&](Engine& engine) { return (engine.*member)(arguments...); });
  };
}

template <class Result, class... Arguments>
auto call(Result (Engine::*member)(Arguments...), bool may_wait = false) {
  return [=](LockedEngine& self, Arguments... arguments) {
    const auto run = [&](Engine& engine) { return (engine.*member)(arguments...); };
    return may_wait ? self.on_state(run) : self.quickly(run);
  };
}

auto reading(const auto& read) {
  return [read](LockedEngine& self) {
    return self.on_state([&](Engine& engine) { return std::invoke(read, engine.read()); });
  };
}

void edit(LockedEngine& self, const std::function<void(Scaler&)>& change) {
  self.on_state([&](Engine& engine) { engine.edit(change); });
}

// Everything is tried on a spare scaler first, so that an error leaves the real one as it was.
void load(LockedEngine& self, const Config& config, bool reconfigures,
          const std::optional<std::string>& checkpoint, std::optional<double> scale,
          std::int32_t clean_steps) {
  const auto apply = [&](Scaler& scaler) {
    if (checkpoint) scaler.restore(*checkpoint);
    const bool edited = scale && (!checkpoint || *scale != scaler.scale());
    // No optimizer is half-way through a step here, so one that was stored open is closed.
    if (scaler.in_step()) scaler.update();
    if (edited && checkpoint && scaler.state() != State::failed) {
      scaler.set_scale(*scale);
    } else if (edited) {
      scaler.adopt(*scale, clean_steps);
    }
  };
  Scaler spare(config, nullptr);
  apply(spare);
  edit(self, [&](Scaler& scaler) {
    scaler.reset();
    if (reconfigures) scaler.reconfigure(config);
    apply(scaler);
  });
}

void bind_values(nb::module_& module) {
  nb::enum_<Writer>(module, "Writer")
      .value("always", Writer::always)
      .value("if_applied", Writer::if_applied)
      .value("optimizer", Writer::optimizer)
      .value("nobody", Writer::nobody);
  nb::enum_<Watched>(module, "Watched")
      .value("loss", Watched::loss)
      .value("before_reduction", Watched::before_reduction);
  nb::enum_<Stage>(module, "Stage")
      .value("ready", Stage::ready)
      .value("checked", Stage::checked)
      .value("interrupted", Stage::interrupted)
      .value("stepped", Stage::stepped);
  nb::class_<Mark>(module, "Mark")
      .def_static("update", &Mark::update)
      .def_static("backward", &Mark::backward)
      .def_static("found", &Mark::found)
      .def_static("left", &Mark::left);
  nb::class_<Verdict>(module, "Verdict")
      .def_ro("apply", &Verdict::apply)
      .def_ro("on_gpu", &Verdict::on_gpu)
      .def_ro("folded", &Verdict::folded)
      .def_ro("grad_scale", &Verdict::grad_scale);
  module.attr("LAG") = Engine::lag;
  module.attr("MOST_OPTIMIZERS") = max_optimizers;
  module.attr("SHARE_BYTES") = sizeof(Share);
  nb::class_<Ranks>(module, "Ranks")
      .def("__init__", [](Ranks* self, std::uint32_t rank, std::uint32_t count, bool shards,
                          Address mine, Address all, std::function<void()> gather) {
        new (self) Ranks{rank,
                         count,
                         shards ? Layout::shards : Layout::replicas,
                         at<Share>(mine),
                         at<Share>(all),
                         std::move(gather)};
      });
}

void bind_step(nb::class_<LockedEngine>& type) {
  type.def("watch_value", call(&Engine::watch))
      .def("watch_on_gpu",
           [](LockedEngine& self, Address value, Watched what) {
             self.quickly([&](Engine& engine) { engine.watch_on_gpu(at<float>(value), what); });
           })
      .def("follow",
           [](LockedEngine& self, std::uint32_t n, const TorchGradients& gradients, Address scale) {
             return self.quickly(
                 [&](Engine& engine) { return engine.follow(n, gradients, at<float>(scale)); });
           })
      .def(
          "run_check",
          [](LockedEngine& self, std::uint32_t n, TorchGradients& gradients, Writer writer,
             Address outputs, const Ranks* ranks, std::optional<double> max_norm, bool flagged,
             bool loss_is_local, bool never_cleared, double largest_norm) {
            const Request request{writer,  at<float>(outputs), ranks,         max_norm,
                                  flagged, loss_is_local,      never_cleared, largest_norm};
            return self.slowly([&](Engine& engine) { return engine.check(n, gradients, request); });
          },
          "optimizer"_a, "gradients"_a, "writer"_a, "outputs"_a, "ranks"_a.none(),
          "max_norm"_a.none(), "flagged"_a, "loss_is_local"_a, "never_cleared"_a, "largest_norm"_a)
      .def("begin_step", call(&Engine::begin_step))
      .def("end_step", call(&Engine::end_step))
      .def("reopen", call(&Engine::reopen))
      .def("update", call(&Engine::update, true))
      .def("poll", call(&Engine::poll, true))
      .def("synchronize", call(&Engine::synchronize, true))
      .def("flush", call(&Engine::flush, true))
      .def("note", call(&Engine::note))
      .def("rescale",
           [](LockedEngine& self, TorchGradients& gradients, Mark mark, bool all) {
             self.slowly([&](Engine& engine) { engine.rescale(gradients, mark, all); });
           })
      .def("stage", quick(&Engine::stage))
      .def("verdict", quick(&Engine::verdict))
      .def("checked", quick(&Engine::checked))
      .def_prop_ro("in_step", quick(&Engine::in_step))
      .def_prop_ro("gpu", quick(&Engine::gpu));
}

void bind_state(nb::class_<LockedEngine>& type) {
  type.def_prop_ro("scale", reading(&Scaler::scale))
      .def_prop_ro("bounds", reading(&Scaler::bounds))
      .def_prop_ro("steps", reading(&Scaler::steps))
      .def_prop_ro("skips", reading(&Scaler::skips))
      .def_prop_ro("clean_steps", reading(&Scaler::clean_steps))
      .def_prop_ro("state", reading([](const Scaler& s) { return to_string(s.state()); }))
      .def_prop_ro("warnings", reading([](const Scaler& scaler) {
                     std::vector<bool> standing;
                     for (const Warning each : all_warnings) standing.push_back(scaler.warns(each));
                     return standing;
                   }))
      .def("checkpoint", reading(&Scaler::checkpoint))
      .def("wait", reading([](const Scaler& /*scaler*/) {}))
      .def("decision", quick(&Engine::decision))
      .def("load", &load, "config"_a, "reconfigures"_a, "checkpoint"_a.none(), "scale"_a.none(),
           "clean_steps"_a)
      .def("set_scale", [](LockedEngine& self,
                           double scale) { edit(self, [&](Scaler& s) { s.set_scale(scale); }); })
      .def("reconfigure",
           [](LockedEngine& self, const Config& config) {
             edit(self, [&](Scaler& scaler) { scaler.reconfigure(config); });
           })
      .def("repair",
           [](LockedEngine& self) {
             bool accepted = false;
             edit(self, [&](Scaler& scaler) { accepted = scaler.repair(); });
             return accepted;
           })
      .def("reset",
           [](LockedEngine& self) {
             edit(self, &Scaler::reset);
             self.quickly([](Engine& engine) { engine.forget_decisions(); });
           })
      .def_rw("keeps_steps", &LockedEngine::keeps_steps)
      .def("take_news", [](LockedEngine& self) {
        News news = self.quickly([&](Engine& /*engine*/) { return std::exchange(self.news, {}); });
        return std::pair(std::move(news.reports), std::move(news.steps));
      });
}

}  // namespace

void bind_engine(nb::module_& module) {
  bind_values(module);
  nb::class_<LockedEngine> type(module, "Engine");
  type.def(nb::init<const Config&>());
  bind_step(type);
  bind_state(type);
}

}  // namespace scalekeeper::python
