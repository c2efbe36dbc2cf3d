#include "python/native/view.hpp"

#include <nanobind/ndarray.h>

#include <array>
#include <cstddef>
#include <cstdint>

namespace scalekeeper::python {
namespace {

using nb::dlpack::dltensor;

// The start of DLPack's C exchange table, which nanobind does not declare.
struct Exchange {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const Exchange* older;
  std::array<void*, 3> owning_calls;
  int (*describe)(void* tensor, dltensor* out);
};

// Looked up once, and never released.
struct Torch {
  nb::handle module = nb::module_::import_("torch").release();
  nb::handle tensor = nb::object(module.attr("Tensor")).release();
  nb::handle parameter = nb::object(module.attr("nn").attr("Parameter")).release();
  nb::handle strided = nb::object(module.attr("strided")).release();
  nb::handle layout = PyUnicode_InternFromString("layout");
  const Exchange* exchange = find_exchange(tensor);

  static const Exchange* find_exchange(nb::handle type) {
    const auto capsule = nb::cast<nb::capsule>(type.attr("__dlpack_c_exchange_api__"));
    const auto* table = static_cast<const Exchange*>(capsule.data());
    while (table != nullptr && table->major_version != nb::dlpack::major_version)
      table = table->older;
    if (table == nullptr || table->describe == nullptr)
      throw nb::import_error("this PyTorch does not offer DLPack 1; upgrade scalekeeper");
    return table;
  }
};

// Nothing for a subclass, or for a tensor without strided memory, such as a sparse one.
std::optional<dltensor> describe(nb::handle tensor) {
  static const Torch torch;
  if (!tensor.type().is(torch.tensor) && !tensor.type().is(torch.parameter)) return std::nullopt;
  // DLPack would refuse it too, but at half a millisecond for the exception.
  if (!nb::getattr(tensor, torch.layout).is(torch.strided)) return std::nullopt;
  dltensor described;
  if (torch.exchange->describe(tensor.ptr(), &described) == 0) return described;
  PyErr_Clear();
  return std::nullopt;
}

std::optional<DType> type_of(const dltensor& tensor) {
  const auto is = [&](nb::dlpack::dtype_code code, std::uint8_t bits) {
    return tensor.dtype == nb::dlpack::dtype{static_cast<std::uint8_t>(code), bits, 1};
  };
  if (is(nb::dlpack::dtype_code::Float, 32)) return DType::fp32;
  if (is(nb::dlpack::dtype_code::Float, 16)) return DType::fp16;
  if (is(nb::dlpack::dtype_code::Bfloat, 16)) return DType::bf16;
  return std::nullopt;
}

// Nothing for a device that this build cannot serve.
std::optional<int> device_of(const dltensor& tensor) {
#ifdef SCALEKEEPER_EMULATED_CUDA
  if (tensor.device.device_type == nb::device::cpu::value) return 0;
#else
  if (tensor.device.device_type == nb::device::cpu::value) return cpu_device;
#endif
#ifdef SCALEKEEPER_WITH_CUDA
  if (tensor.device.device_type == nb::device::cuda::value) return tensor.device.device_id;
#endif
  return std::nullopt;
}

// Nothing if the values overlap or have gaps between them.
std::optional<std::size_t> dense_count(const dltensor& tensor) {
  std::int64_t count = 1;
  for (int axis = 0; axis < tensor.ndim; ++axis) count *= tensor.shape[axis];
  // Some axis must have, as its stride, the size of all that lies inside it.
  for (std::int64_t inside = 1; inside < count;) {
    int axis = tensor.ndim - 1;
    while (axis >= 0 && (tensor.shape[axis] == 1 || tensor.strides[axis] != inside)) --axis;
    if (axis < 0) return std::nullopt;
    inside *= tensor.shape[axis];
  }
  return static_cast<std::size_t>(count);
}

bool laid_out_alike(const dltensor& a, const dltensor& b) {
  if (a.ndim != b.ndim) return false;
  for (int axis = 0; axis < a.ndim; ++axis) {
    if (a.shape[axis] != b.shape[axis]) return false;
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

void* start_of(const dltensor& tensor) {
  return static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

}  // namespace

std::optional<View> view_of(nb::handle tensor, nb::handle master) {
  const std::optional<dltensor> values = describe(tensor);
  if (!values) return std::nullopt;
  const std::optional<DType> dtype = type_of(*values);
  const std::optional<int> device = device_of(*values);
  const std::optional<std::size_t> count = dense_count(*values);
  if (!dtype || !device || !count) return std::nullopt;
  View view{{.data = start_of(*values), .count = *count, .dtype = *dtype}, *device};
  if (master.is_none()) return view;

  const std::optional<dltensor> wide = describe(master);
  if (!wide || type_of(*wide) != DType::fp32 || device_of(*wide) != device ||
      !laid_out_alike(*values, *wide))
    return std::nullopt;
  view.tensor.master = static_cast<float*>(start_of(*wide));
  return view;
}

}  // namespace scalekeeper::python
