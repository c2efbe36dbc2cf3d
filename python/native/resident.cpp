// The scaler on the GPU, for Python. Streams and device memory are passed as addresses.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "python/native/gradients.hpp"
#include "python/native/inbox.hpp"
#include "python/native/publish.hpp"
#include "scalekeeper/cuda/scaler.hpp"

namespace scalekeeper::python {
namespace {

using Address = std::uintptr_t;

float* floats_at(Address address) {
  return reinterpret_cast<float*>(address);  // NOLINT(*-no-int-to-ptr)
}

class Resident : public Inbox {
 public:
  Resident(const Config& config, Address stream) : scaler_(config, stream_at(stream), sink()) {
    take();  // The host's scaler has given the config's notices.
  }

  void check(std::uint32_t optimizer, Address loss, Gradients& gradients, bool writes,
             Address found_inf, Address grad_scale, Address stream) {
    cuda::TensorList& list = gradients.on_device(gradients.devices().at(0), stream_at(stream));
    last_ = writes ? scaler_.unscale(optimizer, floats_at(loss), list, stream_at(stream))
                   : scaler_.check(optimizer, floats_at(loss), list, stream_at(stream));
    publish(last_, floats_at(found_inf), floats_at(grad_scale), stream_at(stream));
  }

  void update(Address scale, Address stream) {
    scaler_.update(stream_at(stream));
    copy(floats_at(scale), scaler_.scale(), stream);
  }

  // Waits.
  std::optional<Decision> last_decision(Address stream) {
    if (last_ == nullptr) return std::nullopt;
    Decision decision;
    copy(&decision, last_, stream);
    cuda::require(cudaStreamSynchronize(stream_at(stream)), "waiting for a decision");
    return decision;
  }

  std::string checkpoint(Address stream) { return scaler_.checkpoint(stream_at(stream)); }

  void restore(std::string_view text, Address stream) {
    scaler_.restore(text, stream_at(stream));
    last_ = nullptr;
  }

 private:
  template <class T>
  static void copy(T* to, const T* from, Address stream) {
    cuda::require(cudaMemcpyAsync(to, from, sizeof(T), cudaMemcpyDefault, stream_at(stream)),
                  "copying");
  }

  cuda::Scaler scaler_;
  const Decision* last_ = nullptr;
};

}  // namespace

void bind_resident(nb::module_& module) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<Resident>(module, "Resident")
      .def(nb::init<const Config&, Address>())
      .def("check", &Resident::check)
      .def("update", &Resident::update, Unlocked())
      .def("last_decision", &Resident::last_decision, Unlocked())
      .def("checkpoint", &Resident::checkpoint, Unlocked())
      .def("restore", &Resident::restore, Unlocked())
      .def("take_reports", &Resident::take);
#ifdef SCALEKEEPER_EMULATED_CUDA
  // PyTorch's own CPU operations do not queue behind ours.
  emulator::run_at_once();
  module.def("stream_waits", [] { return emulator::calls().stream_waits; });
#endif
}

}  // namespace scalekeeper::python
