#include "python/native/torch.hpp"

#include <dlpack/dlpack.h>
#include <nanobind/stl/string.h>

#include <cstddef>
#include <cstdint>
#include <set>

#ifdef SCALEKEEPER_WITH_CUDA
#include "scalekeeper/cuda/gpus.hpp"
#endif

namespace scalekeeper::python {
namespace {

// Looked up once, and never released.
struct Torch {
  nb::handle module = nb::module_::import_("torch").release();
  nb::handle tensor = nb::object(module.attr("Tensor")).release();
  nb::handle parameter = nb::object(module.attr("nn").attr("Parameter")).release();
  nb::handle strided = nb::object(module.attr("strided")).release();
  nb::handle to_dlpack = nb::object(module.attr("_C").attr("_to_dlpack")).release();
  nb::handle layout = PyUnicode_InternFromString("layout");
  const DLPackExchangeAPI* exchange = find_exchange(tensor);  // Null before PyTorch 2.10.
  std::set<int> served_gpus{};
  bool has_refused = false;

  static const DLPackExchangeAPI* find_exchange(nb::handle type) {
    const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
    if (!nb::isinstance<nb::capsule>(capsule)) return nullptr;
    const auto* header =
        static_cast<DLPackExchangeAPIHeader*>(nb::cast<nb::capsule>(capsule).data());
    while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION)
      header = header->prev_api;
    const auto* table = reinterpret_cast<const DLPackExchangeAPI*>(header);
    return table != nullptr && table->dltensor_from_py_object_no_sync != nullptr ? table : nullptr;
  }
};

Torch& torch() {
  static Torch looked_up;
  return looked_up;
}

struct Described : DLTensor {
  nb::object owner;  // Of the shape and the strides, if they are a copy.
};

// Nothing for a subclass, or for a tensor without strided memory, such as a sparse one.
std::optional<Described> describe(nb::handle tensor) {
  Torch& api = torch();
  if (!tensor.type().is(api.tensor) && !tensor.type().is(api.parameter)) return std::nullopt;
  // DLPack refuses it too, but at half a millisecond for the exception. Once is enough.
  if (api.has_refused && !nb::getattr(tensor, api.layout).is(api.strided)) return std::nullopt;
  Described described{};
  if (api.exchange != nullptr) {
    if (api.exchange->dltensor_from_py_object_no_sync(tensor.ptr(), &described) == 0)
      return described;
  } else if (PyObject* capsule =
                 PyObject_CallFunctionObjArgs(api.to_dlpack.ptr(), tensor.ptr(), nullptr)) {
    const auto* managed = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
    return Described{managed->dl_tensor, nb::steal(capsule)};
  }
  PyErr_Clear();
  api.has_refused = true;
  return std::nullopt;
}

std::optional<DType> type_of(const DLTensor& tensor) {
  const auto is = [&](DLDataTypeCode code, std::uint8_t bits) {
    return tensor.dtype.code == code && tensor.dtype.bits == bits && tensor.dtype.lanes == 1;
  };
  if (is(kDLFloat, 32)) return DType::fp32;
  if (is(kDLFloat, 16)) return DType::fp16;
  if (is(kDLBfloat, 16)) return DType::bf16;
  return std::nullopt;
}

#ifdef SCALEKEEPER_EMULATED_CUDA
constexpr bool emulated = true;  // Tensors on the CPU then stand for those on GPU 0.
#else
constexpr bool emulated = false;
#endif

// Nothing for a device that the kernels do not serve.
std::optional<int> device_of(const DLTensor& tensor) {
  const DLDevice device = tensor.device;
  if (device.device_type == kDLCPU) return emulated ? 0 : host_device;
  if (device.device_type == kDLCUDA && torch().served_gpus.contains(device.device_id))
    return device.device_id;
  return std::nullopt;
}

#ifdef SCALEKEEPER_WITH_CUDA
cudaStream_t current_stream(int device) {
  void* stream = nullptr;
  if (emulated) return nullptr;
  if (torch().exchange == nullptr) {
    const nb::gil_scoped_acquire locked;
    stream =
        PyLong_AsVoidPtr(torch().module.attr("_C").attr("_cuda_getCurrentRawStream")(device).ptr());
  } else if (torch().exchange->current_work_stream(kDLCUDA, device, &stream) != 0) {
    const nb::gil_scoped_acquire locked;
    throw nb::python_error();
  }
  return static_cast<cudaStream_t>(stream);
}

cuda::Memory allocate(int device, std::size_t bytes) {
  const nb::gil_scoped_acquire locked;
  nb::object tensor = nb::module_::import_("scalekeeper._devices").attr("allocate")(device, bytes);
  void* memory = PyLong_AsVoidPtr(tensor.attr("data_ptr")().ptr());
  return {memory, [owner = tensor.release()](void* /*memory*/) {
            const nb::gil_scoped_acquire locked_again;
            owner.dec_ref();
          }};
}
#endif

// Nothing if the values overlap or have gaps between them.
std::optional<std::size_t> dense_count(const DLTensor& tensor) {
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

bool laid_out_alike(const DLTensor& a, const DLTensor& b) {
  if (a.ndim != b.ndim) return false;
  for (int axis = 0; axis < a.ndim; ++axis) {
    if (a.shape[axis] != b.shape[axis]) return false;
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

void* start_of(const DLTensor& tensor) {
  return static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

}  // namespace

std::optional<View> view_of(nb::handle tensor, nb::handle master) {
  const std::optional<Described> values = describe(tensor);
  if (!values) return std::nullopt;
  const std::optional<DType> dtype = type_of(*values);
  const std::optional<int> device = device_of(*values);
  const std::optional<std::size_t> count = dense_count(*values);
  if (!dtype || !device || !count) return std::nullopt;
  View view{{.data = start_of(*values), .count = *count, .dtype = *dtype}, *device};
  if (master.is_none()) return view;

  const std::optional<Described> wide = describe(master);
  if (!wide || type_of(*wide) != DType::fp32 || device_of(*wide) != device ||
      !laid_out_alike(*values, *wide))
    return std::nullopt;
  view.tensor.master = static_cast<float*>(start_of(*wide));
  return view;
}

std::shared_ptr<engine::Gpus> gpus() {
#ifdef SCALEKEEPER_WITH_CUDA
  return cuda::gpus({current_stream, allocate});
#else
  return nullptr;
#endif
}

void bind_devices(nb::module_& module) {
  torch();
  module.attr("EMULATED") = emulated;
  module.def("probe", []([[maybe_unused]] int device) {
#ifdef SCALEKEEPER_WITH_CUDA
    std::string obstacle = cuda::probe(device);
    if (obstacle.empty()) torch().served_gpus.insert(device);
    return obstacle;
#else
    return std::string("this build of scalekeeper has no CUDA code");
#endif
  });
#ifdef SCALEKEEPER_EMULATED_CUDA
  // PyTorch's own CPU operations do not queue behind ours.
  emulator::run_at_once();
#endif
#ifdef SCALEKEEPER_WITH_CUDA
  module.def("host_waits", &cuda::host_waits);
#endif
}

}  // namespace scalekeeper::python
