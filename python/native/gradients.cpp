#include "python/native/gradients.hpp"

#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <utility>

namespace scalekeeper::python {
namespace {

nb::handle grad() {
  static const nb::handle name = PyUnicode_InternFromString("grad");
  return name;
}

bool is_counted(const nb::bytes& counted, std::size_t position) {
  const std::string_view flags(counted.c_str(), counted.size());
  return flags.empty() || flags.at(position) != 0;
}

}  // namespace

bool TorchGradients::changed(nb::handle groups) {
  static const nb::handle key = PyUnicode_InternFromString("params");
  bool same = true;
  std::size_t count = 0;
  for (const nb::handle group : groups) {
    for (const nb::handle parameter : nb::list(nb::object(group[key]))) {
      if (count == parameters_.size()) parameters_.push_back(nullptr);
      same = std::exchange(parameters_[count++], parameter.ptr()) == parameter.ptr() && same;
    }
  }
  same = same && count == parameters_.size();
  parameters_.resize(count);
  return !same;
}

void TorchGradients::start(std::size_t count) {
  clear(count);
  owners_.clear();
  present_.assign(count, 0);
}

void TorchGradients::keep(std::size_t position, const View& view, nb::handle tensor,
                          nb::handle master, bool counted) {
  owners_.push_back(nb::borrow(tensor));
  if (!master.is_none()) owners_.push_back(nb::borrow(master));
  put(position, view.tensor, view.device, counted);
}

bool TorchGradients::add(std::size_t position, nb::handle tensor, nb::handle master, bool counted) {
  present_.at(position) = 1;
  const std::optional<View> view = view_of(tensor, master);
  if (view) keep(position, *view, tensor, master, counted);
  return view.has_value();
}

std::vector<std::size_t> TorchGradients::lend(const nb::list& leaves, const nb::list& parameters,
                                              const nb::list& buffers, const nb::bytes& counted) {
  std::vector<std::size_t> others;
  for (std::size_t n = 0; n < present_.size(); ++n) {
    const nb::object leaf = leaves[n];
    const nb::object master = parameters[n];
    if (leaf.is(master)) continue;
    const nb::object gradient = nb::getattr(leaf, grad());
    const nb::object buffer = buffers[n];
    const std::optional<View> view = view_of(gradient, buffer);
    if (view && view->tensor.dtype == DType::fp16) {
      nb::setattr(master, grad(), buffer);
      present_[n] = 1;
      keep(n, *view, gradient, buffer, is_counted(counted, n));
    } else {
      others.push_back(n);
    }
  }
  return others;
}

std::vector<std::size_t> TorchGradients::collect(const nb::list& parameters,
                                                 const nb::bytes& counted) {
  std::vector<std::size_t> others;
  for (std::size_t n = 0; n < present_.size(); ++n) {
    if (present_[n] != 0) continue;
    const nb::object gradient = nb::getattr(parameters[n], grad());
    if (!gradient.is_none() && !add(n, gradient, Py_None, is_counted(counted, n)))
      others.push_back(n);
  }
  return others;
}

std::vector<std::size_t> TorchGradients::collect_tensors(const nb::list& tensors,
                                                         const nb::list& masters) {
  start(tensors.size());
  std::vector<std::size_t> others;
  for (std::size_t n = 0; n < present_.size(); ++n) {
    const nb::object tensor = tensors[n];
    if (!tensor.is_none() &&
        !add(n, tensor, masters.empty() ? nb::none() : nb::object(masters[n]), true))
      others.push_back(n);
  }
  return others;
}

void bind_gradients(nb::module_& module) {
  nb::enum_<Pass>(module, "Pass")
      .value("census", Pass::census)
      .value("multiply", Pass::multiply)
      .value("unscale", Pass::unscale)
      .value("refresh", Pass::refresh)
      .value("write_back", Pass::write_back);
  nb::class_<Census>(module, "Census")
      .def(nb::init<>())
      .def_rw("positive_inf", &Census::positive_inf)
      .def_rw("negative_inf", &Census::negative_inf)
      .def_rw("nan", &Census::nan)
      .def_rw("overflowing", &Census::overflowing)
      .def_rw("sum_squares", &Census::sum_squares)
      .def_rw("max_abs", &Census::max_abs)
      .def_prop_ro("offenders", &Census::offenders)
      .def_prop_rw(
          "first",
          [](const Census& self) -> std::optional<std::pair<std::uint32_t, std::uint64_t>> {
            if (!self.first.known()) return std::nullopt;
            return std::pair(self.first.tensor, self.first.index);
          },
          [](Census& self, std::pair<std::uint32_t, std::uint64_t> place) {
            self.first = {0, place.first, place.second};
          })
      .def("merge", [](const Census& self, const Census& other) { return merge(self, other); });
  nb::class_<cpu::Checksums>(module, "Checksums")
      .def(nb::init<>())
      .def("forget", &cpu::Checksums::forget);
  nb::class_<TorchGradients>(module, "Gradients")
      .def(nb::init<>())
      .def("changed", &TorchGradients::changed)
      .def("start", &TorchGradients::start)
      .def("add", [](TorchGradients& self, std::size_t position, nb::handle tensor,
                     bool counted) { return self.add(position, tensor, Py_None, counted); })
      .def("lend", &TorchGradients::lend)
      .def("collect", &TorchGradients::collect)
      .def("collect_tensors", &TorchGradients::collect_tensors)
      .def("put_others",
           [](TorchGradients& self, std::function<Census(float)> census,
              std::function<void(float)> multiply) {
             self.put_others({std::move(census), std::move(multiply)});
           })
      .def("present", &TorchGradients::present)
      .def("set_names", &TorchGradients::set_names)
      .def("name", &TorchGradients::name)
      .def_prop_ro("only_gpu", &TorchGradients::only_gpu)
      .def_prop_ro("first_fp16", &TorchGradients::first_fp16)
      .def("run", &TorchGradients::run, nb::arg(), nb::arg(), nb::arg("checksums") = nb::none(),
           nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace scalekeeper::python
