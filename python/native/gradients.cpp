#include "python/native/gradients.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "scalekeeper/kernels.hpp"

namespace scalekeeper::python {

void Gradients::clear(std::size_t count) {
  count_ = count;
  has_fp16_ = awaits_write_ = false;
  owners_.clear();
  for (auto& [device, table] : tables_) table.in_use = false;
}

bool Gradients::put(std::size_t position, nb::handle tensor, nb::handle master) {
  const std::optional<View> view = view_of(tensor, master);
  if (!view) return false;
  if (master.is_none()) {
    has_fp16_ = has_fp16_ || view->tensor.dtype == DType::fp16;
  } else {
    awaits_write_ = true;
    owners_.push_back(nb::borrow(master));
  }
  Table& table = tables_[view->device];
  if (!std::exchange(table.in_use, true)) table.tensors.assign(count_, {});
  table.tensors.at(position) = view->tensor;
  owners_.push_back(nb::borrow(tensor));
  return true;
}

nb::list Gradients::collect(nb::handle groups, const nb::dict& sources) {
  static const nb::handle grad = PyUnicode_InternFromString("grad");
  std::size_t position = 0;
  for (const nb::handle group : groups) position += nb::len(nb::object(group["params"]));
  clear(std::exchange(position, 0));
  nb::list others;
  for (const nb::handle group : groups) {
    for (const nb::handle parameter : nb::object(group["params"])) {
      const nb::object gradient = nb::getattr(parameter, grad);
      const nb::handle source =
          sources.empty()
              ? nullptr
              : PyDict_GetItem(sources.ptr(), nb::steal(PyLong_FromVoidPtr(parameter.ptr())).ptr());
      if (!gradient.is_none() &&
          !(source ? put(position, source, gradient) : put(position, gradient)))
        others.append(nb::make_tuple(position, parameter));
      ++position;
    }
  }
  return others;
}

std::vector<std::size_t> Gradients::collect_pairs(const nb::list& tensors,
                                                  const nb::list& masters) {
  clear(tensors.size());
  std::vector<std::size_t> others;
  for (std::size_t n = 0; n < count_; ++n) {
    if (!put(n, nb::object(tensors[n]), nb::object(masters[n]))) others.push_back(n);
  }
  return others;
}

std::vector<int> Gradients::devices() const {
  std::vector<int> all;
  for (const auto& [device, table] : tables_) {
    if (table.in_use) all.push_back(device);
  }
  return all;
}

nb::bytes Gradients::present() const {
  std::vector<std::uint8_t> flags(count_);
  for (const auto& [device, table] : tables_) {
    for (std::size_t t = 0; table.in_use && t < count_; ++t) {
      if (table.tensors[t].count > 0) flags[t] = 1;
    }
  }
  return nb::bytes(flags.data(), flags.size());
}

Census Gradients::run(int device, Pass pass, float multiplier,
                      [[maybe_unused]] std::uintptr_t stream) {
  const nb::gil_scoped_release unlocked;
  std::vector<Tensor>& tensors = tables_.at(device).tensors;
  Census census;
  if (device == cpu_device) census = cpu::run(pass, tensors, multiplier);
#ifdef SCALEKEEPER_WITH_CUDA
  if (device != cpu_device) {
    cudaStream_t on = stream_at(stream);
    const Census* found = on_device(device, on).run(pass, multiplier, on);
    if (takes_census(pass)) {
      cuda::require(cudaMemcpyAsync(&census, found, sizeof census, cudaMemcpyDefault, on),
                    "copying a census");
      cuda::require(cudaStreamSynchronize(on), "waiting for a census");
    }
  }
#endif
  if (pass == Pass::census) return census;
  for (Tensor& each : tensors) {
    if (each.master != nullptr) each = {.data = each.master, .count = each.count};
  }
  awaits_write_ = false;
  return census;
}

#ifdef SCALEKEEPER_WITH_CUDA
void Gradients::set_names(std::vector<std::string> names) {
  if (names == names_) return;
  names_ = std::move(names);
  for (auto& [device, table] : tables_) table.list.reset();
}

cuda::TensorList& Gradients::on_device(int device, cudaStream_t stream) {
  Table& table = tables_.at(device);
  const auto same = [](const Tensor& a, const Tensor& b) {
    return a.data == b.data && a.count == b.count && a.dtype == b.dtype && a.master == b.master;
  };
  if (!table.list || table.uploaded.size() != count_) {
    std::vector<Tensor> named = table.tensors;
    for (std::size_t t = 0; t < std::min(count_, names_.size()); ++t) named[t].name = names_[t];
    table.list = std::make_unique<cuda::TensorList>(named, stream);
  } else if (!std::ranges::equal(table.tensors, table.uploaded, same)) {
    table.list->rebind(table.tensors, stream);
  }
  table.uploaded = table.tensors;
  return *table.list;
}
#endif

void bind_gradients(nb::module_& module) {
  nb::enum_<Pass>(module, "Pass")
      .value("census", Pass::census)
      .value("multiply", Pass::multiply)
      .value("unscale", Pass::unscale)
      .value("refresh", Pass::refresh);
  nb::class_<Gradients>(module, "Gradients")
      .def(nb::init<>())
      .def("clear", &Gradients::clear)
      .def("put", [](Gradients& self, std::size_t position,
                     nb::handle tensor) { return self.put(position, tensor); })
      .def("collect_pairs", &Gradients::collect_pairs)
      .def_prop_ro("awaits_write", &Gradients::awaits_write)
      .def("collect", &Gradients::collect)
      .def("present", &Gradients::present)
      .def_prop_ro("devices", &Gradients::devices)
      .def_prop_ro("has_fp16", &Gradients::has_fp16)
#ifdef SCALEKEEPER_WITH_CUDA
      .def("set_names", &Gradients::set_names)
#endif
      .def("run", [](Gradients& self, Evidence& evidence, int device, Pass pass, float multiplier,
                     std::uintptr_t stream) {
        evidence.findings.census =
            merge(evidence.findings.census, self.run(device, pass, multiplier, stream));
      });
}

}  // namespace scalekeeper::python
